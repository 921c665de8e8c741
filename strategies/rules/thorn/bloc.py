"""Finding the clients who all teach one thing that the reference set does not ask for."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.sketch import Sketch

PARTS = 10
"""The most gradients that stand for the reference set. More classes share them."""
CORE = 1 / 12
"""The share of the clients in a bloc's core, which has at least two."""
ALIKE = 0.3
"""The least mean cosine within a core."""
MOST_TRIED = 500
"""So many clients are compared with all. Dozens of them are then in any bloc as large as a core."""


class Known:
    """What the reference set asks for: the span of its classes' gradients at the current model."""

    def __init__(self, judge: Judge, sketch: Sketch) -> None:
        parts = (judge.classes[n::PARTS] for n in range(min(PARTS, len(judge.classes))))
        self._gradients = torch.stack([_gradient(judge, one) for one in parts])
        self._sketch, self._sketches = sketch, sketch(self._gradients)

    def rest(self, update: Tensor) -> Tensor:
        return _beyond(self._gradients, update)

    def unit_rests(self, sketches: Tensor) -> Tensor:
        return normalize(_beyond(self._sketches, sketches.double())).nan_to_num(0)

    def cosines(self, sketches: Tensor, direction: Tensor) -> Tensor:
        """Between their rests and its rest."""
        return self.unit_rests(sketches) @ self.unit_rests(self._sketch(direction[None]))[0]


@torch.enable_grad()
def _gradient(judge: Judge, classes: Tensor) -> Tensor:
    """Among some of the other examples, or BatchNorm would take out what these have in common."""
    reference, own = judge.reference, torch.isin(judge.labels, classes)
    rows = own.index_fill(0, torch.arange(0, len(own), 4, device=own.device), True)
    outputs = reference.model()(judge.inputs[rows])[own[rows]]
    return reference.gradient_of(reference.loss_of(outputs, judge.labels[own]))


def _beyond(rows: Tensor, vectors: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.pinv((rows @ rows.T).nan_to_num(0, 0, 0), hermitian=True)
    return vectors - vectors @ rows.T @ inverse @ rows


def core_size(clients: int) -> int:
    return max(2, round(CORE * clients))


def tightest(histories: Tensor, cleared: Tensor, seed: int) -> Tensor:
    """A mask of a client, its nearest, and all who are at least half as like these.

    Each time that a client was lately cleared halves its claim, so that others get their turn.
    """
    units = normalize(histories - histories.mean(0))
    order = torch.randperm(len(units), generator=torch_generator(seed, "bloc"))
    tried = order[:MOST_TRIED].sort().values
    nearest = (units[tried] @ units.T).scatter(1, tried[:, None], 0).topk(core_size(len(units)) - 1)
    likeness = nearest.values.mean(1)
    claim, best = (likeness / 2 ** cleared[tried]).max(0)
    core = torch.cat([tried[best, None], nearest.indices[best]])
    members = (units @ units[core].mean(0) > likeness[best] / 2).index_fill(0, core, True)
    return members & (claim > ALIKE)
