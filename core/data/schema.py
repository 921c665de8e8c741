"""The one description of the data that every party shares, and that is saved with the model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import JsonValue

from fedthorn.core.config.catalog import TASKS, import_object
from fedthorn.core.config.settings import Settings
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.signature import Signature

if TYPE_CHECKING:  # it imports torch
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
    """A table's input column: a number, a date or time, or one of some categories."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    """What stands in for a missing number, where the schema fills those in."""
    profile: Profile | None = None
    other: bool = False
    """Whether one more input stands for every value that is not among the categories."""
    unit: str = ""
    """What the server's file has beside each number, such as `%` or `kg`."""
    periods: list[float] | None = None
    """For dates and times. The inputs are `t`, the days since 1970, and then for each period `p`
    `sin(2 pi t / p)` and `cos(2 pi t / p)`. Without the period 1, `t` is rounded down."""

    @property
    def width(self) -> int:
        if self.categories is None:
            return 1 + 2 * len(self.periods or [])
        return len(self.categories) + self.other


class Processor(Settings):
    """The image processor of a hub's library. It is only data: the code is the library's."""

    hub: str
    settings: dict[str, JsonValue]


class Resizing(Settings):
    """How images are brought to the size that a pretrained model wants."""

    short_side: int | None = None
    """The shorter side is scaled to this, and the centre cut out. Without it, nothing is cut."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bilinear"
    )
    processor: Processor | None = None
    """It takes the place of the two above, which are how schemas of format 1 say it."""


class Schema(Signature):
    """A signature, and how stored data is turned into the inputs that it asks for."""

    mean: list[float] = [0.0]
    std: list[float] = [1.0]
    """A model sees `(stored value - mean) / std`, per channel or per feature."""
    channels_last: bool = False
    """Whether the channels lie along an input's last axis, and not its first."""
    bound: float | None = None
    """The size at which scaled values are cut off."""
    mirror: bool = True
    """Whether an image keeps its label when mirrored."""
    columns: list[Column] = []
    """A table's columns, in the order of the model's inputs. Each category takes one input."""
    label_unit: str | list[str] = ""
    """What the server's file has beside each label that is a number. A list goes with `targets`."""
    fill_missing: bool = False
    drop_unlabelled: bool = False
    pixel_bits: int | None = None
    """The depth of images with more than 8 bits. Left out, it is 16."""
    resizing: Resizing | None = None
    """Set where a pretrained model dictates the images' shape and scaling."""
    pixel_scale: Literal["stated", "measured", "signed"] = "stated"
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
