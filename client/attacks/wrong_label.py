"""The ToFi paper's data attack."""

from __future__ import annotations

from fedthorn.client.attacks.base import Attack, Scene
from fedthorn.core.lazy import torch


class WrongLabel(Attack):
    """Training on random labels."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, scene: Scene
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if scene.schema.classes is None:  # targets are standardised
            random = torch.randn(labels.shape, generator=scene.generator)
        else:
            random = torch.randint(scene.schema.outputs, labels.shape, generator=scene.generator)
        return inputs, random.to(labels)
