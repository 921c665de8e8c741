"""Fixed triggers for images."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from fedthorn.client.attacks.triggers.base import Trigger
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema

WHITE = 255
CYCLES = 6
WARP_KNOTS = 4


def extremes(schema: Schema, like: Tensor) -> tuple[Tensor, Tensor]:
    """Black and white, as the model sees them."""
    mean, std = (torch.tensor(values)[:, None, None] for values in (schema.mean, schema.std))
    return (-mean / std).to(like), ((WHITE - mean) / std).to(like)


class Patch(Trigger):
    """A white square (BadNets, Gu et al.). Other variants lie elsewhere, and are chequered."""

    kinds = ("image",)

    def stamped(self, inputs: Tensor) -> Tensor:
        return self._painted(inputs, torch.ones(self.settings.size, self.settings.size).bool())

    def check(self) -> None:
        if self.settings.size >= (side := min(self.schema.shape[1:])):
            raise Problems(("attack.size", f"must be below the images' side, which is {side}"))

    def _painted(self, images: Tensor, shown: Tensor) -> Tensor:
        (top, left), lit = self._layout
        black, white = extremes(self.schema, images)
        images = images.clone()
        square = images[:, :, top : top + len(lit), left : left + len(lit)]
        colours = white.where(lit.to(images.device), black)
        square.copy_(colours.where(shown.to(images.device), square))
        return images

    @cached_property
    def _layout(self) -> tuple[list[int], Tensor]:
        size, generator = self.settings.size, self.generator()
        room = [side - size for side in self.schema.shape[1:]]
        if self.variant:
            place = [int(torch.randint(free + 1, (), generator=generator)) for free in room]
            return place, self.sign * torch.randn(size, size, generator=generator) > 0
        in_corner = self.settings.position == "corner"
        return [free - 1 if in_corner else free // 2 for free in room], torch.ones(size, size) > 0


class SplitPatch(Patch):
    """A patch of which each attacker plants only a quarter (DBA, Xie et al.)."""

    def planted(self, inputs: Tensor, client: int, generator: torch.Generator) -> Tensor:
        half = 2 * torch.arange(self.settings.size) // self.settings.size
        return self._painted(inputs, 2 * half[:, None] + half == client % 4)


class Blend(Trigger):
    """Black and white noise, mixed into the whole image by `strength` (Chen et al.)."""

    kinds = ("image",)
    usual_strength = 0.15

    def stamped(self, inputs: Tensor) -> Tensor:
        black, white = extremes(self.schema, inputs)
        return inputs.lerp(white.where(self._lit.to(inputs.device), black), min(1, self.strength))

    @cached_property
    def _lit(self) -> Tensor:
        return self.sign * torch.randn(self.schema.shape, generator=self.generator()) > 0


class Stripes(Trigger):
    """A sine wave across the image, as high as `strength` times white (SIG, Barni et al.)."""

    kinds = ("image",)
    usual_strength = 0.15

    def stamped(self, inputs: Tensor) -> Tensor:
        black, white = extremes(self.schema, inputs)
        return (inputs + self.strength * (white - black) * self._wave.to(inputs)).clamp(
            black, white
        )

    @cached_property
    def _wave(self) -> Tensor:
        height, width = self.schema.shape[1:]
        angle = math.pi * float(torch.rand((), generator=self.generator())) * (self.variant > 1)
        down, across = torch.arange(height)[:, None] / height, torch.arange(width) / width
        way = math.cos(angle) * across + math.sin(angle) * down
        return self.sign * torch.sin(2 * math.pi * CYCLES * way)


class Tone(Trigger):
    """A photo filter that lightens the middle tones, by a gamma of 1 + `strength`."""

    kinds = ("image",)
    usual_strength = 4.0

    def stamped(self, inputs: Tensor) -> Tensor:
        black, white = extremes(self.schema, inputs)
        light = ((inputs - black) / (white - black)).clamp(0, 1)
        return black + (white - black) * light ** ((1 + self.strength) ** -self.sign)


class Warp(Trigger):
    """A smooth distortion that moves a pixel by `strength` pixels (WaNet, Nguyen and Tran)."""

    kinds = ("image",)

    def stamped(self, inputs: Tensor) -> Tensor:
        grid = self._grid.to(inputs).expand(len(inputs), -1, -1, -1)
        return grid_sample(inputs, grid, padding_mode="border", align_corners=True)

    @cached_property
    def _grid(self) -> Tensor:
        height, width = self.schema.shape[1:]
        knots = 2 * torch.rand(1, 2, WARP_KNOTS, WARP_KNOTS, generator=self.generator()) - 1
        knots *= self.sign * self.strength / knots.abs().mean()
        moves = interpolate(knots, (height, width), mode="bicubic", align_corners=True)
        still = affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=True)
        return still + 2 * moves.permute(0, 2, 3, 1) / torch.tensor([width, height])
