"""The built-in models. Each fits itself to the shape of the input and the number of outputs."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from fedthorn.core.errors import InputError


def linear(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """No hidden layer: linear, logistic, Poisson or Cox regression, as the task has it."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


def mlp(input_shape: Sequence[int], outputs: int, hidden: int = 100) -> nn.Module:
    """One hidden layer of 100 units. Takes any input."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


def mlp_medium(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`mlp` with 200 units."""
    return mlp(input_shape, outputs, 200)


def mlp_large(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`mlp` with 400 units."""
    return mlp(input_shape, outputs, 400)


def lenet(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """LeNet-5, with ReLU and max pooling."""
    channels, height, width = _image(input_shape, "lenet")
    # Smaller images are padded up to the 32 x 32 that it was designed for.
    padding = [max(0, (32 - side + 1) // 2) for side in (height, width)]
    area = math.prod(
        ((side + 2 * extra - 4) // 2 - 4) // 2
        for side, extra in zip((height, width), padding, strict=True)
    )
    return _channels_last(
        nn.Sequential(
            nn.Conv2d(channels, 6, 5, padding=(padding[0], padding[1])),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(6, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * area, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, outputs),
        )
    )


def cnn(
    input_shape: Sequence[int], outputs: int, widths: Sequence[int] = (16, 32, 64)
) -> nn.Module:
    """Three convolutions of 16, 32 and 64 channels, with GroupNorm."""
    channels, *sides = _image(input_shape, "cnn")
    layers: list[nn.Module] = []
    for out in widths:
        # Pooling first leaves a quarter of the work to the norm and the activation.
        layers += [nn.Conv2d(channels, out, 3, padding=1, bias=False)]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.GroupNorm(4, out), nn.ReLU()]
        channels, sides = out, [-(-side // 2) for side in sides]
    head = nn.Linear(channels * math.prod(sides), outputs)
    return _channels_last(nn.Sequential(*layers, nn.Flatten(), head))


def cnn_medium(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`cnn` with 24, 48 and 96 channels."""
    return cnn(input_shape, outputs, (24, 48, 96))


def cnn_large(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`cnn` with four convolutions, of 32, 64, 128 and 128 channels."""
    return cnn(input_shape, outputs, (32, 64, 128, 128))


def resnet18(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """ResNet-18 with BatchNorm, and a 3 x 3 stem for images of up to 64 pixels."""
    return _resnet18(input_shape, outputs, nn.BatchNorm2d)


def resnet18_gn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """`resnet18` with GroupNorm, which does not mind skewed batches."""
    return _resnet18(input_shape, outputs, lambda channels: nn.GroupNorm(2, channels))


def _resnet18(
    input_shape: Sequence[int], outputs: int, norm: Callable[[int], nn.Module]
) -> nn.Module:
    from torchvision import models

    channels, *sides = _image(input_shape, "resnet18")
    network = models.resnet18(num_classes=outputs, norm_layer=norm)
    if max(sides) <= 64:
        network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return _channels_last(network)


def _image(shape: Sequence[int], model: str) -> Sequence[int]:
    if len(shape) != 3:
        raise InputError(f"{model} takes images, but an input here has shape {shape}; use mlp")
    return shape


def _channels_last(network: nn.Module) -> nn.Module:
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return network
