"""The built-in models for segmentation."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from fedthorn.core.errors import InputError


class UNet(nn.Module):
    def __init__(self, input_shape: Sequence[int], outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise InputError(f"unet takes images, but an input here has shape {list(input_shape)}")
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([input_shape[0], *widths]))
        self.up = nn.ModuleList(_block(deep + own, own) for deep, own in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.down[0](images)]
        for block in list(self.down)[1:]:
            levels.append(block(max_pool2d(levels[-1], 2, ceil_mode=True)))
        features = levels.pop()
        for block, level in zip(self.up, reversed(levels), strict=True):
            features = block(torch.cat([interpolate(features, level.shape[2:]), level], 1))
        logits: Tensor = self.head(features)
        return logits


def unet(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """For segmentation: a U-Net of 8, 16 and 32 channels, with GroupNorm."""
    return UNet(input_shape, outputs, (8, 16, 32))


def unet_medium(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`unet` with four levels, of 16 to 128 channels."""
    return UNet(input_shape, outputs, (16, 32, 64, 128))


def unet_large(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`unet` with five levels, of 32 to 512 channels."""
    return UNet(input_shape, outputs, (32, 64, 128, 256, 512))


def _block(channels: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given in (channels, width):
        layers += [nn.Conv2d(given, width, 3, padding=1, bias=False), nn.GroupNorm(4, width)]
        layers += [nn.ReLU()]
    return nn.Sequential(*layers)
