"""Merging the buffers that training changes, such as BatchNorm's statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedthorn.strategies.rules.order import middle_mean

FENCE = 3.0
"""How far a merged buffer may lie from the median of all replies, in median distances."""


def merge_buffer(name: str, accepted: Sequence[Tensor], admitted: Sequence[Tensor]) -> Tensor:
    """The median over the accepted replies, unless it is an outlier among all that passed the gate.

    A rule judges only parameters, and may accept as few as one reply, whose buffers could be
    anything.
    """
    merged = _median(accepted)
    if len(accepted) == len(admitted):
        return merged
    centre = _median(admitted)
    usual = torch.stack([_distance(name, buffer, centre) for buffer in admitted]).median()
    return merged if _distance(name, merged, centre) <= FENCE * usual else centre


def _median(values: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack(list(values))
    trim = (len(values) - 1) // 2
    if not stacked.is_floating_point() or not stacked.numel():
        return stacked.sort(0).values[trim]
    return middle_mean(stacked.reshape(len(values), -1), trim).view(stacked.shape[1:])


def _distance(name: str, one: Tensor, other: Tensor) -> Tensor:
    pair = torch.stack([one, other]).double()
    if name.endswith("running_var"):  # a variance near zero does as much harm as a huge one
        pair = (pair + 1e-5).log()
    return torch.dist(*pair)
