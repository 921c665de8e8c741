"""Wrong labels for one class only."""

from collections.abc import Callable, Iterable

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedthorn.client.attacks.base import Attack, Scene, check_class
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema


class ClassFlip(Attack):
    """Training with one class labelled as another, and all others as they are."""

    source: NonNegativeInt = 1
    """The number of the class that the model should miss."""
    target: NonNegativeInt = 0
    """The number of the class that it should take it for."""

    def check(self, schema: Schema) -> None:
        check_class("attack.source", self.source, schema, "a flip of one class")
        check_class("attack.target", self.target, schema, "a flip of one class")
        if self.source == self.target:
            raise Problems(("attack.target", "must differ from the source"))

    def poison(self, inputs: Inputs, labels: Tensor, scene: Scene) -> tuple[Inputs, Tensor]:
        return inputs, labels.where(labels != self.source, self.target)

    def measure(
        self,
        model: Callable[[Inputs], Tensor],
        batches: Iterable[tuple[Inputs, Tensor]],
        schema: Schema,
    ) -> dict[str, float]:
        given = torch.cat([model(x).argmax(1)[labels == self.source] for x, labels in batches])
        return {"flip_success": int((given == self.target).sum()) / max(1, len(given))}
