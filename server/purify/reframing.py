"""Small shifts and stretches that the fresh model is taught to ignore."""

import torch
from torch import Tensor

SHARE, SHIFT, ZOOM = 0.5, 0.025, 0.1
"""The share of a batch that is reframed, and by how much of an image's side."""


def reframed(images: Tensor) -> Tensor:
    """The last of the batch are each shifted and stretched in their own way.

    It takes 0.3 ms for a batch of CIFAR's, in each of 2,500 steps. torch's `affine_grid` and
    `grid_sample` take 0.8 ms (benchmarks/plumbing.py).
    """
    kept, moved = images.tensor_split([len(images) - int(SHARE * len(images))])
    count, channels, height, width = moved.shape
    rows, columns = _lines(count, height), _lines(count, width)
    pixels = (width * rows[:, :, None] + columns[:, None]).flatten(1).to(images.device)
    shown = moved.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1))
    return torch.cat([kept, shown.view(moved.shape)])


def _lines(count: int, side: int) -> Tensor:
    """The rows, or the columns, that each image is to show."""
    zoom, shift = 1 - ZOOM * torch.rand(count, 1) ** 2, SHIFT * side * torch.randn(count, 1)
    middle = (side - 1) / 2
    return (middle + shift + zoom * (torch.arange(side) - middle)).round().clamp(0, side - 1).long()
