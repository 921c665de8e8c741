"""Which values a model's outputs can take, found by running it with random weights.

So it does not matter how the model is written, nor how far it has been trained.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedthorn.core.data.inputs import Inputs, mapped
from fedthorn.core.training.outputs import run_model
from fedthorn.core.training.randomness import seeded_torch

SCALES = (1, 8, 64) * 16
"""Of the weights in each trial. Large ones saturate an activation, but may overflow."""
SLACK = 1e-3
"""By which a chance may pass 0 or 1, as when a small number is added for a logarithm's sake."""
REPEATS, SMALL, HUGE = 3, 4, 100


@dataclass
class Reach:
    shape: torch.Size
    """Of one example's outputs."""
    is_random: bool
    """Whether the model draws random numbers."""
    sums_to_one: bool = True
    """Whether an example's outputs always do, or their exponentials."""
    _lows: list[float] = field(default_factory=list)
    _highs: list[float] = field(default_factory=list)

    @property
    def low(self) -> float:
        return min(self._lows, default=math.inf)

    @property
    def high(self) -> float:
        return max(self._highs, default=-math.inf)

    @property
    def floor(self) -> float:
        """A value that the outputs evidently cannot fall below."""
        return _floor(self._lows, self.high)

    @property
    def ceiling(self) -> float:
        return -_floor([-one for one in self._highs], -self.low)

    @property
    def is_settled(self) -> bool:
        ends = self._lows, [-one for one in self._highs]
        return self.low < self.high and all(_recurs(end) or min(end) < -HUGE for end in ends)

    def note(self, outputs: Tensor) -> None:
        if outputs.isnan().any():
            return
        self._lows.append(float(outputs.min()))
        self._highs.append(float(outputs.max()))
        chances = outputs.exp() if self._lows[-1] < -SLACK else outputs
        self.sums_to_one &= outputs.ndim > 1 and bool((chances.sum(1) - 1).abs().max() < 0.01)


@torch.no_grad()
def reach_of(
    model: nn.Module, inputs: Inputs, training: bool, enough: Callable[[Reach], bool]
) -> Reach | None:
    """It stops once it has seen `enough`. There is none if the model fails on these inputs."""
    trained = [one for one in model.parameters() if one.requires_grad]
    device = next(model.parameters(), torch.empty(0)).device
    few = inputs[:2] if isinstance(inputs, Tensor) else inputs
    few = mapped(lambda tensor: tensor.to(device), few)

    def run() -> Tensor:
        return run_model(model, mapped(Tensor.clone, few))  # it may work in place

    with seeded_torch(0, device):
        first_draw = torch.rand(1, device=device)
    with _borrowed(model, trained, training), seeded_torch(0, device):
        try:
            outputs = run()
            reach = Reach(outputs.shape[1:], bool(torch.rand(1, device=device) != first_draw))
            reach.note(outputs)
        except Exception:
            return None
        for scale in SCALES:
            if enough(reach) or reach.is_settled:
                break
            for one in trained:
                one.copy_(torch.randn(one.shape) * scale / math.sqrt(one.shape[1:].numel() or 1))
            with suppress(Exception):  # some layers need valid weights
                reach.note(run())
    return reach if enough(reach) or reach.low < reach.high else None


@contextmanager
def _borrowed(model: nn.Module, trained: list[nn.Parameter], training: bool) -> Iterator[None]:
    """The model in that mode, but for its norms, which need a real batch. All is put back."""
    modes, was_training = {part: part.training for part in model.modules()}, model.training
    buffers = [(part, *one) for part in modes for one in part.named_buffers(recurse=False)]
    contents = [buffer.clone() for *_, buffer in buffers]
    model.train(training)
    values = [one.clone() for one in trained]
    for part in modes:
        part.training &= not isinstance(part, _NormBase)
    try:
        yield
    finally:
        for one, value in zip(trained, values, strict=True):
            one.copy_(value)
        for (part, name, buffer), content in zip(buffers, contents, strict=True):
            buffer.data = content
            setattr(part, name, buffer)
        model.train(was_training)
        for part, mode in modes.items():
            part.training = mode


def _floor(lows: list[float], high: float) -> float:
    low = min(lows)
    if _recurs(lows) or (-SMALL < low < 0 and high > HUGE):  # the latter as after a GELU
        return low
    return 0 if low >= 0 else -math.inf


def _recurs(lows: list[float]) -> bool:
    """Whether different weights have led to the same least value, as only a bound makes them."""
    return sum(one <= min(lows) + 1e-5 for one in lows) >= REPEATS
