"""Buying weight with a false count of examples."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from fedthorn.client.attacks.base import Attack, Scene
from fedthorn.core.config.sections import Share


class FalseSize(Attack):
    """A false count of examples, and training with too few flipped labels to stand out."""

    count: Annotated[int, Field(ge=0, le=1_000_000_000)] = 1_000_000
    """The number of examples that it claims to hold."""
    flipped: Share = 0.2
    """The share of the labels that it flips."""

    def poison(self, inputs: Tensor, labels: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
        labels, false = labels.clone(), round(self.flipped * len(labels))
        labels[:false] = scene.schema.task.flipped(labels[:false])
        return inputs, labels

    def garble(
        self, tensors: dict[str, Tensor], count: float, scene: Scene
    ) -> tuple[dict[str, Tensor], float]:
        return tensors, self.count
