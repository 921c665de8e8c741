"""Consistent wrong labels."""

import torch

from fedthorn.client.attacks.base import Attack, Scene


class LabelFlip(Attack):
    """Training with label `C - 1 - y`, or with a regression's target mirrored in its mean."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, scene: Scene
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return inputs, scene.schema.task.flipped(labels)
