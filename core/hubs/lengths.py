"""Running a batch of texts in parts of like length, since padding takes as long as text."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

CALL_TOKENS = 64
"""One more call of a model costs a CPU about as much as this many tokens."""


def like_lengths(lengths: Sequence[int], device: torch.device) -> list[list[int]]:
    """The places of each part, longest first. On a GPU calls cost more than padding does."""
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])

    def parts(places: list[int]) -> Iterator[list[int]]:
        longest, count = lengths[places[0]], len(places)
        saved = [(longest - lengths[one]) * (count - cut) for cut, one in enumerate(places)]
        if max(saved) <= CALL_TOKENS:
            yield places
        else:
            cut = saved.index(max(saved))
            yield from (*parts(places[:cut]), *parts(places[cut:]))

    return [*parts(order)] if device.type == "cpu" else [order]


def in_parts(run: Callable[[list[int]], Tensor], parts: Sequence[list[int]]) -> Tensor:
    """The rows that `run` gives for each part's places, back in the batch's order."""
    order = torch.tensor([place for part in parts for place in part])
    return torch.cat([*map(run, parts)])[order.argsort()]
