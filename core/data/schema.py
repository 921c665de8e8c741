"""The one description of the data that every party shares, and that is saved with the model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from fedthorn.core.config.catalog import TASKS, import_object
from fedthorn.core.config.settings import Settings, added
from fedthorn.core.data.resizing import Resizing
from fedthorn.core.errors import InputError

if TYPE_CHECKING:
    from fedthorn.core.tasks.base import Task


class Profile(Settings):
    """How the server's own values of a column are spread, in round figures."""

    low: float
    high: float
    mean: float
    std: float
    small: float
    """The size that 2% of the values that are not 0 fall below."""
    typical: float
    """The median size of the values that are not 0."""


class Column(Settings):
    """A table's input column: a number, or one of some categories."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    """What stands in for a missing number, where the schema fills those in."""
    profile: Profile | None = added(None)
    other: bool = False
    """Whether one more input stands for every value that is not among the categories."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories) + self.other


class Schema(Settings):
    format: Literal[1, 2] = 2
    """A run or a kit with format 1 reads and cuts its data as it did when it was begun."""
    kind: Literal["image", "table", "array", "text", "structured"]
    """`structured` inputs are tuples or dicts, or vary in length."""
    shape: list[int]
    """The shape of one model input. Images are channels, height, width. Empty if it has none."""
    classes: list[str] | None
    """The classes' names, in the order of the model's outputs; none for regression."""
    mean: list[float] = [0.0]
    std: list[float] = [1.0]
    """A model sees `(stored value - mean) / std`, per channel or per feature."""
    channels_last: bool = False
    """Whether the channels lie along an input's last axis, and not its first."""
    bound: float | None = None
    """The size at which scaled values are cut off."""
    mirror: bool = True
    """Whether an image keeps its label when mirrored."""
    label: str | None = None
    """The name of the label column."""
    columns: list[Column] = []
    """A table's columns, in the order of the model's inputs. Each category takes one input."""
    fill_missing: bool = False
    target_mean: float = 0.0
    target_std: float = 1.0
    """A regression model learns `(label - target_mean) / target_std`."""
    labels_as_given: bool = False
    """Whether a regression's labels stay as they are, for a loss of the user's own."""

    class_counts: list[int] | None = added(None)
    """About how many examples of each class the server holds."""
    positive: str | None = added(None)
    """Which of two classes is the one to find. Left out, it is the last."""
    drop_unlabelled: bool = added(False)
    pixel_bits: int | None = added(None)
    """The depth of images with more than 8 bits. Left out, it is 16."""
    task_name: str | None = added(None)
    """The task. Left out, it is `classification` if there are classes, and else `regression`."""
    text: str | None = added(None)
    """The name of the column of text."""
    max_tokens: int | None = added(None)
    resizing: Resizing | None = added(None)
    """Set where a pretrained model dictates the images' shape and scaling."""
    negative_counts: list[int] | None = added(None)
    """For each of several labels, how many of the server's examples lack it."""
    mask_shape: list[int] | None = added(None)
    mask_values: list[int] | None = added(None)
    """The value that stands for each class in a mask."""
    void_value: int | None = added(None)
    """The value of a mask's pixels that have no label."""
    pixel_scale: Literal["stated", "measured", "signed"] = added("stated")
    """Where `pixel_bits` comes from; or `signed`, if values reach as far below 0 as above it."""

    @property
    def scaling(self) -> dict[str, Any]:
        return self.model_dump(include={"mean", "std", "target_mean", "target_std"})

    def unscaled(self) -> Schema:
        return self.model_copy(
            update={key: Schema.model_fields[key].default for key in self.scaling}
        )

    @property
    def task(self) -> Task:
        name = self.task_name or ("regression" if self.classes is None else "classification")
        if name not in TASKS:
            raise InputError(f"the data's task is {name}, which needs a newer FedThorn")
        task: Task = import_object(TASKS[name])(self)
        return task

    @property
    def outputs(self) -> int:
        return self.task.outputs
