"""A small vision transformer: an architecture that Thorn's trials were not designed on."""

import torch
from torch import Tensor, nn

WIDTH, PATCH = 48, 7


class Transformer(nn.Module):
    def __init__(self, input_shape: tuple[int, int, int], outputs: int) -> None:
        super().__init__()
        channels, height, width = input_shape
        self.patches = nn.Conv2d(channels, WIDTH, PATCH, stride=PATCH)
        self.places = nn.Parameter(torch.randn(height * width // PATCH**2, WIDTH) / 2)
        layer = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, **layer) for _ in range(2))
        self.body = nn.Sequential(*layers, nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.patches(images).flatten(2).mT + self.places).mean(1))
