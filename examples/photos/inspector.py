"""A model of your own: a frozen first layer, BatchNorm and dropout."""

from torch import nn


def build(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Both arguments are optional: FedThorn passes those that the function takes."""
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 8, 5, stride=2).requires_grad_(False),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16, outputs),
    )
