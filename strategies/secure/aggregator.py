"""Measuring and summing updates of which the server has only one share."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from flwr.app import Array
from torch import Tensor

from fedthorn.core.errors import InputError
from fedthorn.core.secure import messages, ring
from fedthorn.core.secure.limits import Limits
from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.wire import npy
from fedthorn.strategies.aggregator import Aggregator, Measurements, within
from fedthorn.strategies.secure.link import HelperLink
from fedthorn.strategies.sketch import NO_SKETCH, Sketch

LENGTH_BUCKETS = 128
"""The most for a rule that takes no sketch of its own, and still needs lengths."""
HIDDEN_LENGTH = 3
"""From this many times the sketch's length, the fresh rows give an update's length instead.

So the result repeats although those rows never do, and nothing large hides from the sketch.
"""


@dataclass
class Shares(Aggregator):
    shares: Sequence[ring.Ring]
    clients: Sequence[int]
    like: Tensor
    """The model's parameters, for the length, type and device of a sum."""
    helper: HelperLink
    limits: Limits
    round: int
    seed: int
    with_buffers: bool
    numbers: int = 0
    """How many the server has learnt of each update."""
    out_of_range: list[int] = field(default_factory=list)
    is_summed: bool = False
    buffers: Tensor | None = None
    """The weighted mean of the changes to the buffers, if that is wanted."""

    def __len__(self) -> int:
        return len(self.shares)

    @property
    def fewest(self) -> int:
        return self.limits.fewest_clients

    def measure(self, directions: Iterable[Tensor], sketch: Sketch = NO_SKETCH) -> Measurements:
        arrays, steps = self._in_eight_bits(directions)
        room = min(LENGTH_BUCKETS, self.limits.most_numbers - len(steps) - ring.CHECKS)
        used = sketch if sketch.buckets else Sketch(max(1, room), self.seed % 2**63)
        arrays[messages.PLACES] = messages.as_array(used.places(len(self.like)).numpy())
        *views, places = (npy.read_header(one.data).view(one.data) for one in arrays.values())
        fresh = secrets.token_bytes(ring.SEED_BYTES)
        rows = ring.Rows(views, places, used.buckets, fresh)
        request = messages.Measure(round=self.round, buckets=used.buckets, check_seed=fresh)
        theirs = self.helper.computes(request, (len(self), len(rows)), arrays)
        self.numbers = len(rows)

        seen = torch.from_numpy(theirs + rows.times(self.shares)).double() / ring.SCALE
        products, checks, sketches = seen.split([len(steps), ring.CHECKS, used.buckets], 1)
        lengths, checked = sketches.norm(dim=1), checks.square().mean(1).mul(2).sqrt()
        self.out_of_range = (checked > 2 * ring.LONGEST / ring.SCALE).nonzero().ravel().tolist()
        lengths = checked.where(checked > HIDDEN_LENGTH * lengths, lengths)
        products = products * torch.tensor(steps, dtype=torch.float64)
        return Measurements(products, lengths, sketches[:, : sketch.buckets])

    def capped(self, weights: Tensor) -> Tensor:
        barred = torch.tensor(self.out_of_range, dtype=torch.int64)
        return within(self.limits, weights.index_fill(0, barred, 0))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights, size = self.capped(weights.cpu().double()), len(self.like)
        if not weights.any():
            return torch.zeros_like(self.like)
        whole = (weights / weights.sum() * ring.TOTAL_WEIGHT).round().long().tolist()
        asked = {client: one for client, one in zip(self.clients, whole, strict=True) if one}
        length = len(self.shares[0]) if self.with_buffers else size
        request = messages.Sum(round=self.round, weights=asked, with_buffers=self.with_buffers)
        theirs, self.is_summed = self.helper.computes(request, (length,)), True
        total = torch.empty(length, dtype=self.like.dtype)
        for columns, ours in ring.weighted_sums(self.shares, whole, length):
            total.numpy()[columns] = (ours + theirs[columns]) / sum(whole)
        self.buffers = total[size:] / ring.BUFFER_SCALE if self.with_buffers else None
        return total[:size].mul_(float(weights.sum()) / ring.SCALE).to(self.like.device)

    def rows(self) -> Tensor:
        raise InputError("under secure aggregation, no rule can read single updates")

    def _in_eight_bits(self, directions: Iterable[Tensor]) -> tuple[dict[str, Array], list[float]]:
        """With what one unit of each stands for. Rounding at random keeps the small entries."""
        chance = torch.rand(len(self.like), generator=torch_generator(self.seed, "rounding"))
        arrays: dict[str, Array] = {}
        steps = []
        for direction in directions:
            steps.append(float(direction.abs().max()) / 127)
            units = (direction / steps[-1]).cpu().nan_to_num_(0).add_(chance).floor_()
            arrays[str(len(arrays))] = messages.as_array(units.clamp_(-127, 127).char().numpy())
        return arrays, steps
