"""DP-SGD (Abadi et al.): Poisson batches, each example's gradient clipped, and noise on the sum."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Batch, Examples
from fedthorn.core.data.inputs import mapped
from fedthorn.core.data.sources import ItemSource
from fedthorn.core.privacy.library import DPOptimizer, GradSampleModule
from fedthorn.core.privacy.randomness import Randomness
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights

MOST_VALUES = 1 << 22
"""Of the examples' gradients that are held at once. A larger batch is taken in parts."""

Change = Callable[[Iterable[Batch]], Iterable[Batch]]


@dataclass(frozen=True)
class DpSgd:
    learner: Learner
    clip: float
    noise: float
    """As a multiple of `clip`."""
    rate: float
    steps: int
    randomness: Randomness

    def train(
        self,
        start: Weights,
        examples: Examples,
        settings: TrainSettings,
        change: Change = iter,
        *,
        proximal_mu: float = 0.0,
        optimizer: Optimizer | None = None,
    ) -> Weights:
        """The buffers come back as they were, since no noise covers them."""
        learner, seed = self.learner, self.randomness.seed()
        step = partial(self._set_gradients, examples, change)
        with gradients_by_example(learner):
            steps = (step for _ in range(self.steps))
            trained = learner.descend(
                start, steps, settings, seed, proximal_mu=proximal_mu, optimizer=optimizer
            )
        return Weights(trained.vector, start.buffers)

    def _set_gradients(self, examples: Examples, change: Change) -> None:
        learner, generator = self.learner, np.random.default_rng(self.randomness.seed())
        drawn = np.flatnonzero(self.randomness.uniform(len(examples)).numpy() < self.rate)
        size = part_size(learner, examples)
        parts = (
            examples.training_batch(drawn[first : first + size], generator, learner.device)
            for first in range(0, len(drawn), size)
        )
        sums = clipped_sums(learner, change(parts), self.clip)
        for parameter, total in zip(learner.trained, sums, strict=True):
            noise = self.randomness.normal(total.numel()).view(total.shape).to(total.device)
            # Added in float64, so that the last bits of the result say nothing of the sum.
            mean = (total.double() + self.noise * self.clip * noise) / (self.rate * len(examples))
            parameter.grad = torch.empty_like(parameter).copy_(mean)


def part_size(learner: Learner, examples: Examples) -> int:
    """Items are padded to the longest among them, so one would change the others' gradients."""
    if isinstance(examples.source, ItemSource):
        return 1
    return max(1, min(learner.chunk, MOST_VALUES // learner.layout.size))


@contextmanager
def gradients_by_example(learner: Learner) -> Iterator[None]:
    hooked = GradSampleModule(learner.model, loss_reduction="sum", strict=False)
    layers = list(hooked.iterate_submodules(learner.model))
    for layer in layers:
        vars(layer)["_call_impl"] = partial(_insulated, layer._call_impl)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        for layer in layers:
            vars(layer).pop("_call_impl", None)
        hooked.to_standard_module()


def _insulated(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Opacus misreads images that are laid out channels last, and its hooks fail if the next
    layer works in place. A hook of our own would come too early to prevent that."""
    plain = mapped(partial(Tensor.clone, memory_format=torch.contiguous_format), arguments)
    result = call(*plain, **keywords)
    return result.clone() if isinstance(result, Tensor) else result


def clipped_sums(learner: Learner, batches: Iterable[Batch], clip: float) -> list[Tensor]:
    """For each trained parameter. No example adds more than `clip` to all of them together."""
    for module in learner.model.modules():  # Opacus passes over a layer in evaluation mode
        module.training |= any(one.requires_grad for one in module.parameters(recurse=False))
    parameters: list[Any] = learner.trained
    clipper = DPOptimizer(
        _Parameters(parameters), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1
    )
    for inputs, labels in batches:
        _total_loss(learner, learner.forward(inputs), labels).backward()
        for one in parameters:
            if one.grad_sample is None:
                one.grad_sample = one.new_zeros(len(labels), *one.shape)
            one.grad_sample.nan_to_num_(0, 0, 0)  # else one example would show in every weight
        clipper.clip_and_accumulate()
        for one in parameters:
            one.grad = one.grad_sample = None
    return [
        torch.zeros_like(one) if one.summed_grad is None else one.summed_grad for one in parameters
    ]


class _Parameters(torch.optim.Optimizer):
    """Opacus only clips. The step is taken by the client's own optimiser."""

    def __init__(self, parameters: list[Any]) -> None:
        self.param_groups = [{"params": parameters}]


def _total_loss(learner: Learner, outputs: Tensor, labels: Tensor) -> Tensor:
    """A loss such as Dice ties a batch's examples together, so it gets them one at a time."""
    if learner.loss_is_a_mean:
        return len(labels) * learner.loss(outputs, labels)
    return torch.stack([*map(learner.loss, outputs.split(1), labels.split(1))]).sum()
