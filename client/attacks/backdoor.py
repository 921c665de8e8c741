"""A trigger that makes the model give a chosen label."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat

from fedthorn.client.attacks.base import Attack, Scene
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema
from fedthorn.core.tasks.classification import Classification

SIDE, WHITE = 3, 255


class Patch(Attack):
    """A white 3 x 3 patch that should give a target label."""

    target: NonNegativeInt = 0
    """The number of the class that the patch should give."""
    position: Literal["corner", "centre"] = "corner"
    """`corner` is one pixel in from the bottom right."""

    def check(self, schema: Schema) -> None:
        if schema.kind != "image" or type(schema.task) is not Classification:
            found = f"here the inputs are {schema.kind} data, and the task is {schema.task}"
            raise Problems(("attack.name", f"a backdoor needs images in classes, but {found}"))
        if self.target >= schema.outputs:
            raise Problems(("attack.target", f"the classes are 0 to {schema.outputs - 1}"))

    def measure(
        self,
        model: Callable[[torch.Tensor], torch.Tensor],
        batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
        schema: Schema,
    ) -> dict[str, float]:
        """The share of stamped examples of other classes that get the target label."""
        fooled = torch.cat(
            [
                (model(self.stamped(inputs, schema)).argmax(1) == self.target)[
                    labels != self.target
                ]
                for inputs, labels in batches
            ]
        )
        return {"backdoor_success": int(fooled.sum()) / max(1, len(fooled))}

    def stamped(self, images: torch.Tensor, schema: Schema) -> torch.Tensor:
        top, left = (
            side - SIDE - 1 if self.position == "corner" else (side - SIDE) // 2
            for side in schema.shape[1:]
        )
        white = (WHITE - torch.tensor(schema.mean)) / torch.tensor(schema.std)
        images = images.clone()
        images[:, :, top : top + SIDE, left : left + SIDE] = white[:, None, None].to(images)
        return images


class Backdoor(Patch):
    """Training with half of each batch stamped with a white 3 x 3 patch and a target label."""

    boost: PositiveFloat = 3.0
    """The update is multiplied by this."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, scene: Scene
    ) -> tuple[torch.Tensor, torch.Tensor]:
        half, labels = len(labels) // 2, labels.clone()
        labels[:half] = self.target
        return torch.cat([self.stamped(inputs[:half], scene.schema), inputs[half:]]), labels

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return scene.received.lerp(trained, self.boost)
