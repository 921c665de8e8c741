"""The one description of the data that every party shares, and that is saved with the model."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.settings import Settings


class Column(Settings):
    """A table's input column: a number, or one of some categories."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    """What stands in for a missing number, where the schema fills those in."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class Schema(Settings):
    format: Literal[1] = 1
    kind: Literal["image", "table", "array"]
    shape: list[int]
    """Of one model input. Images are channels, height, width."""
    classes: list[str] | None
    """Their names, in the order of the model's outputs; none for regression."""
    mean: list[float] = [0.0]
    std: list[float] = [1.0]
    """A model sees `(stored value - mean) / std`, per channel or per feature."""
    mirror: bool = True
    """Whether an image keeps its label when mirrored."""
    label: str | None = None
    """The name of the label column."""
    columns: list[Column] = []
    """In the order of the model's inputs, where a category column takes one input per category."""
    fill_missing: bool = False
    target_mean: float = 0.0
    target_std: float = 1.0
    """A regression model learns `(label - target_mean) / target_std`."""

    @property
    def outputs(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    def scaled(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Labels as the model learns them."""
        if self.classes is not None:
            return labels
        # Rounded first, as the server's own labels are before it knows their mean.
        labels = labels.astype(np.float32)
        return ((labels.astype(np.float64) - self.target_mean) / self.target_std).astype(np.float32)
