"""Training several copies of one model in shared kernels. A small model alone leaves a GPU idle."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.func import vmap

from fedthorn.core.data.examples import Batch
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights


def train_together(
    learner: Learner,
    start: Weights,
    batches: Sequence[Iterable[Batch]],
    optimizer_for: Callable[[list[nn.Parameter]], Optimizer],
) -> Tensor:
    """Each copy's trained parameters, as a row. All must have as many batches.

    Torch raises for a model that cannot be run so, such as one with dropout.
    """
    learner.write(start)
    learner.start_training()
    stacks = [nn.Parameter(torch.stack([one.detach()] * len(batches))) for one in learner.trained]
    optimizer, losses = optimizer_for(stacks), vmap(learner.loss_with)
    with torch.enable_grad():
        for step in zip(*batches, strict=True):
            learner.reader.study(learner.model, step[0][0])  # which cannot be done under vmap
            for copies, inputs, labels in _by_shape(step):
                theirs = stacks if len(copies) == len(step) else [one[copies] for one in stacks]
                losses(theirs, inputs, labels).sum().backward()
            if learner.max_grad_norm:
                _clip([one.grad for one in stacks if one.grad is not None], learner.max_grad_norm)
            optimizer.step()
            for stack in stacks:
                stack.grad = None
    named = dict(zip(learner.named, stacks, strict=True))
    return learner.layout.flatten(named, start.vector.device, (len(batches),))


def _clip(gradients: Sequence[Tensor], limit: float) -> None:
    """Each copy's by itself."""
    norms = torch.cat([one.reshape(len(one), -1) for one in gradients], 1).norm(dim=1)
    for one in gradients:
        one.mul_((limit / norms).clamp(max=1).view(-1, *[1] * (one.ndim - 1)))


def _by_shape(step: Sequence[Batch]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """The last batch of a pass is smaller than the others."""
    alike = defaultdict(list)
    for copy, (inputs, _) in enumerate(step):
        alike[inputs.shape].append(copy)
    for copies in alike.values():
        inputs, labels = zip(*(step[copy] for copy in copies), strict=True)
        yield copies, torch.stack(inputs), torch.stack(labels)
