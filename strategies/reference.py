"""The server's reference set, as rules use it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import Dataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Batch, Examples, as_targets
from fedthorn.core.data.inputs import Chunks, Inputs
from fedthorn.core.data.sources import Rows
from fedthorn.core.log import log
from fedthorn.core.seeds import derive, numpy_generator
from fedthorn.core.tasks.base import IGNORED
from fedthorn.core.text import list_names
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import make_optimizer
from fedthorn.core.training.weights import Weights

if TYPE_CHECKING:
    from fedthorn.core.privacy.stand_in import StandIn

# A round scores many models on the same batches, so those of a small set are prepared only once.
CACHED_VALUES = 50_000_000
SMALL, FEW = 50, 10
"""With fewer examples than these, in a set or in one of its classes, a warning is given."""
DIVERGES = "The server's own training diverges, and is left out. Give Thorn train="
NO_SLOPES = "Thorn cannot look for backdoors, as the model has no gradient for its inputs: %s"


class Reference:
    """Scores and trains the current model, moved by an update, on clean examples.

    BatchNorm runs on the statistics of these examples, so no client's buffers sway a score.
    """

    def __init__(self, learner: Learner, examples: Examples) -> None:
        self.learner, self.task = learner, examples.schema.task
        self._flip: Callable[[Tensor], Tensor] = self.task.flipped
        self._warn_once = cache(log.warning)  # shared with its parts
        # Shuffled, so that each batch has the statistics of the whole.
        units = examples.units()  # a part that is held out should hold whole groups
        order = units.rows(np.random.default_rng(0).permutation(len(units)))
        self.examples = examples.subset(order if len(order) > 1 else order.repeat(2))
        learner.start_training()  # in which a frozen BatchNorm stays in evaluation mode
        modules = learner.model.modules()
        self._norms = [m for m in modules if isinstance(m, _BatchNorm) and m.training]
        self._cached: list[Batch] = []
        if len(examples) * np.prod(examples.schema.shape) <= CACHED_VALUES:
            self._cached = list(self._batches())
        self.begin(learner.read(), TrainSettings(), seed=0)

    @classmethod
    def of_dataset(cls, learner: Learner, dataset: Dataset[Any]) -> Self:
        """With no scenario to name the task, it is regression if each output has a target."""
        from fedthorn.core.data.datasets import in_memory  # pyarrow is slow to import

        examples = in_memory(dataset)
        outputs = learner.outputs(learner.read(), examples.subset(examples.rows[:1]))
        if outputs.numel() != examples.labels[0].size:
            classes = [str(number) for number in range(outputs.shape[1])]
            schema = examples.schema.model_copy(update={"classes": classes})
            examples = replace(examples, schema=schema)
        reference = cls(learner, examples)
        reference._flip = partial(_mirrored, as_targets(np.unique(examples.labels)))
        return reference

    def begin(
        self,
        weights: Weights,
        settings: TrainSettings | None,
        seed: int,
        private: "StandIn | None" = None,
    ) -> None:
        """Start a round from these weights. `settings` are how the clients train, if known."""
        self.weights, self.seed, self.private = weights, seed, private
        self.settings, self.trains_as_clients = settings or TrainSettings(), settings is not None
        self._steps: dict[str, Weights] = {}

    @cached_property
    def varied_examples(self) -> int:
        """How many examples have another label than the commonest."""
        _, counts = np.unique(self.examples.labels, axis=0, return_counts=True)
        return len(self.examples) - int(counts.max())

    @cached_property
    @torch.enable_grad()
    def has_slopes(self) -> bool:
        """Whether the inputs are numbers by which the model's outputs can be differentiated."""
        inputs, _ = self.first(2)
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            return False
        try:
            torch.autograd.grad(self.model()(inputs.requires_grad_()).sum(), inputs)
        except RuntimeError as error:
            self._warn_once(NO_SLOPES, str(error))
            return False
        return True

    @cached_property
    def _present(self) -> Tensor:
        return torch.tensor([*self.task.class_counts(self.examples.labels).values()]) > 0

    @cached_property
    def groups(self) -> Rows:
        """Each example's group, numbered in the examples' order. Without groups, each is one."""
        sizes = self.examples.units().sizes
        return np.arange(len(sizes)).repeat(sizes)

    @property
    def group_count(self) -> int:
        return int(self.groups[-1]) + 1

    @property
    def half(self) -> int:
        """How many examples the first half of the groups has."""
        return int(np.searchsorted(self.groups, self.group_count // 2))

    def among_present_classes(self) -> Self:
        """The same, but its loss and its flipped labels leave out the classes that it lacks.

        Unless one of them is likelier than the average present class, or attackers would use it.
        """
        present = self._present
        if present.all() or present.sum() < 2:
            return self
        view, loss = self._afresh(self.weights), self.learner.loss
        allowance = math.log(len(present) / present.sum())

        def among_present(outputs: Tensor, labels: Tensor) -> Tensor:
            absent = ~present.to(outputs.device).view(-1, *[1] * (outputs.ndim - 2))
            masked = loss(outputs.masked_fill(absent, -1e4), labels)
            likeliest = outputs.masked_fill(~absent, -math.inf).amax(1, keepdim=True)
            return masked.maximum(loss(outputs.where(~absent, likeliest), labels) - allowance)

        view.learner = copy(self.learner)
        view.learner.loss = among_present
        if self.examples.labels.dtype.kind != "f":
            view._flip = partial(_mirrored, present.nonzero().ravel())
        return view

    def part(self, positions: slice) -> Self:
        """A reference set of some of the examples, valid for this round. They are shuffled once."""
        part, rows = self._afresh(self.weights), np.arange(len(self.examples))[positions]
        part.examples, part._cached = self.examples.subset(rows), []
        return part

    def second_half(self) -> Self:
        return self.part(slice(self.half, None))

    def after(self, update: Tensor, *purpose: str | int) -> Self:
        """The same examples, for a model moved by `update`. A `purpose` gives it other batches."""
        moved = self._afresh(self.weights.moved(update))
        moved.seed = derive(self.seed, *purpose) if purpose else self.seed
        return moved

    @torch.no_grad()
    def loss(self, update: Tensor | None = None) -> float:
        self._take_on(self.weights if update is None else self.weights.moved(update))
        return float(sum(self._loss_shares()))

    def loss_of(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """An upload can make the outputs NaN, for which a loss on chances would raise an error."""
        return outputs.sum() if outputs.isnan().any() else self.learner.loss(outputs, labels)

    def losses(self, updates: Tensor) -> Tensor:
        return torch.tensor([*map(self.loss, updates)], dtype=torch.float64)

    def sample(self, count: int, *purpose: str | int) -> Batch:
        """Up to `count` examples, drawn anew in each round."""
        order = numpy_generator(self.seed, *purpose).permutation(len(self.examples))
        return self.batch(order[:count])

    def first(self, count: int) -> Batch:
        """Up to `count` examples, the same in every round."""
        return self.batch(np.arange(len(self.examples))[:count])

    def model(self, update: Tensor | None = None) -> Callable[[Inputs], Tensor]:
        """The model after `update`. It is valid until another method but `sample` is called."""
        self._take_on(self.weights if update is None else self.weights.moved(update))
        return lambda inputs: torch.cat([*map(self.learner.forward, self._chunks(inputs))])

    def settled(self, update: Tensor | None) -> Callable[[Inputs], Tensor]:
        """The same as it would be saved: BatchNorm has the clean examples' statistics."""
        weights = self.remeasure(self.weights if update is None else self.weights.moved(update), ())

        def model(inputs: Inputs) -> Tensor:
            self.learner.write(weights)
            self.learner.start_scoring()
            return torch.cat([*map(self.learner.forward, self._chunks(inputs))])

        return model

    @torch.enable_grad()
    def gradient(self, update: Tensor, batch: Batch | None = None) -> Tensor:
        """The gradient of the loss on a batch, or on all examples, after `update`."""
        self._take_on(self.weights.moved(update))
        return reduce(Tensor.add_, map(self.gradient_of, self._loss_shares(batch)))

    def gradient_of(self, value: Tensor) -> Tensor:
        """The gradient of a number that was computed from the outputs of `model`."""
        learner = self.learner
        parts = torch.autograd.grad(
            value, learner.trained, retain_graph=True, materialize_grads=True
        )
        named = dict(zip(learner.named, parts, strict=True))
        return learner.layout.flatten(named, self.weights.vector.device)

    def step(self, *, shuffled: bool = False) -> Tensor:
        """The update of a client that holds the reference set, or the same with shuffled labels."""
        return self._trained("shuffled" if shuffled else "true").vector - self.weights.vector

    def sound_step(self) -> Tensor:
        """`step`, unless it is by guessed settings that blow this model up."""
        own = self.step()
        if self.trains_as_clients or self.loss(own) <= 2 * abs(self.loss()):
            return own
        self._warn_once(DIVERGES)
        return torch.zeros_like(own)

    def noise_lengths(self, counts: Tensor) -> Tensor:
        """How long the noise of private training makes the update of a client of each size."""
        if self.private is None:
            return torch.zeros_like(counts)
        # Rounded, since each new size costs a search for its noise.
        deviations = [self.private.noise(int(float(f"{n:.1g}"))) for n in counts.tolist()]
        return counts.new_tensor(deviations) * math.sqrt(len(self.weights.vector))

    def flipped_step(self) -> Tensor:
        """The update of a client that holds the reference set, and flips its labels."""
        return self._trained("flipped").vector - self.weights.vector

    @torch.no_grad()
    def remeasure(self, weights: Weights, names: Collection[str]) -> Weights:
        """The same model, with these buffers taken from the reference set and from no client.

        BatchNorm's statistics are measured there. Others are as the server's own step leaves them.
        """
        modules = self.learner.model.get_submodule
        if others := [n for n in names if modules(n.rpartition(".")[0]) not in self._norms]:
            own = {name: self._trained("true").buffers[name] for name in others}
            weights = Weights(weights.vector, {**weights.buffers, **own})
        if not self._norms:
            return weights
        self._take_on(weights)
        momenta = [norm.momentum for norm in self._norms]
        for norm in self._norms:
            norm.reset_running_stats()
            norm.momentum = None  # a plain mean over the batches
        for inputs, _ in self._batches():
            self.learner.forward(inputs)
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum
        return Weights(weights.vector, self.learner.read(weights.vector.device).buffers)

    def fitted(self, weights: Weights, names: Collection[str]) -> Weights:
        """After a round of training, in which only the tensors of these names may change."""
        learner, seed = self.learner, derive(self.seed, "own layers")
        batches = learner.batches(self.examples, self.settings, seed)
        own = [parameter for name, parameter in learner.named.items() if name in names]
        optimizer = make_optimizer(own, self.settings)
        trained = learner.train(weights, batches, self.settings, seed, optimizer=optimizer)
        return self.remeasure(trained, ())

    def _afresh(self, weights: Weights) -> Self:
        other = copy(self)
        other.weights, other._steps = weights, {}
        return other

    def _trained(self, labels: Literal["true", "shuffled", "flipped"]) -> Weights:
        if labels in self._steps:  # adaptive attackers run a rule many times in one round
            return self._steps[labels]
        seed, examples = derive(self.seed, "server step"), self.examples
        if labels == "shuffled":
            shuffled = numpy_generator(seed, "labels").permutation(examples.labels)
            examples = replace(examples, labels=shuffled)

        def changed(batches: Iterable[Batch]) -> Iterable[Batch]:
            return ((x, self._flip(y) if labels == "flipped" else y) for x, y in batches)

        if self.private:
            trained = self.private.trained(self.learner, self.weights, examples, changed, seed)
        else:
            batches = changed(self.learner.batches(examples, self.settings, seed))
            trained = self.learner.train(self.weights, batches, self.settings, seed)
        return self._steps.setdefault(labels, trained)

    def batch(self, positions: Rows) -> Batch:
        if self.examples.schema.shape:
            return self.examples.batch(positions, self.learner.device)
        drawn = self.examples.subset(positions).in_order(self.learner.chunk, self.learner.device)
        inputs, labels = zip(*drawn, strict=True)
        return Chunks(inputs), torch.cat(labels)

    def _take_on(self, weights: Weights) -> None:
        self.learner.write(weights)
        self.learner.start_scoring()
        for norm in self._norms:
            norm.train()

    def _batches(self) -> Iterator[Batch]:
        learner = self.learner
        return iter(self._cached or self.examples.in_order(learner.chunk, learner.device))

    def _chunks(self, inputs: Inputs) -> Sequence[Inputs]:
        if isinstance(inputs, Tensor):
            chunks = inputs.tensor_split(-(-len(inputs) // self.learner.chunk))
            # A model may change its input in place, which autograd forbids on such views.
            return [one.clone() for one in chunks] if torch.is_grad_enabled() else chunks
        return inputs if isinstance(inputs, Chunks) else [inputs]

    def _loss_shares(self, batch: Batch | None = None) -> Iterator[Tensor]:
        batches = self._batches() if batch is None else zip(*map(self._chunks, batch), strict=True)
        count = len(self.examples if batch is None else batch[1])
        for inputs, labels in batches:
            yield self.loss_of(self.learner.forward(inputs), labels) * (len(labels) / count)


def _mirrored(values: Tensor, labels: Tensor) -> Tensor:
    """The lowest of the sorted values becomes the highest, and so on. So any loss can take them."""
    values = values[values != IGNORED].to(labels)
    places = torch.searchsorted(values, labels.contiguous()).clamp(max=len(values) - 1)
    return labels.where(labels == IGNORED, values.flip(0)[places])


def warn_if_thin(examples: Examples, name: str) -> None:
    """A few examples can only show what they hold, and a class with few is judged by chance."""
    if (units := len(examples.units())) < SMALL:
        kind = "examples" if units == len(examples) else "groups"
        log.warning("the %s set has only %d %s; 100 to 500 judge better", name, units, kind)
    counts = examples.schema.task.class_counts(examples.labels)
    if absent := [label for label, count in counts.items() if not count]:
        log.warning("the %s set lacks class %s, so it cannot judge by it", name, list_names(absent))
    if few := [f"{count} of class {label}" for label, count in counts.items() if 0 < count < FEW]:
        log.warning("the %s set has too few examples to judge by: %s", name, list_names(few))
