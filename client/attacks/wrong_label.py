"""The ToFi paper's data attack."""

import torch

from fedthorn.client.attacks.base import Attack, Scene


class WrongLabel(Attack):
    """Training on random labels."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, scene: Scene
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return inputs, scene.schema.task.random_labels(labels, scene.generator)
