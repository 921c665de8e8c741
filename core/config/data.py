"""The scenario's `[data]`: where the examples are, how they are read, and how they are cut."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from pydantic import NonNegativeInt as Count
from pydantic import PositiveInt as AtLeastOne

from fedthorn.core.config import limits
from fedthorn.core.config.catalog import DATA_SETS, TASKS
from fedthorn.core.config.limits import Rate
from fedthorn.core.config.objects import KEEPS_OBJECTS, Name
from fedthorn.core.config.settings import Problems, Settings, one_of
from fedthorn.core.errors import InputError

OWN_DATA_KEYS = ("path", "sites", "test")
"""Any of these keys of `[data]` takes the place of a named data set."""


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise InputError("names a value twice")
    return names


Names = Annotated[
    list[Annotated[str, BeforeValidator(lambda name: str(name).strip())]], AfterValidator(_distinct)
]


class DataSettings(Settings):
    path: Name | None = None
    """Your own training data: a table, a folder of images, an .npz file, or `module:function`."""
    test: Name | None = None
    """Your own test set. Left out, it is split off from `path`."""
    reference: Name | None = None
    """The server's own clean examples. Left out, they are split off."""
    public: Name | None = None
    """FedTA's public set. A simulation splits it off from the training data, if it is left out."""
    sites: Annotated[str | Annotated[list[str], Field(min_length=1)], KEEPS_OBJECTS] | None = None
    """In place of `path`: a folder, a glob or a list, with a simulated client for each entry."""
    validation: Name | None = None
    """The server's examples for choosing the best model. Left out, see `validation_size`."""
    name: Annotated[str, one_of("data set", *DATA_SETS)] | None = Field(
        default_factory=lambda given: None if any(map(given.get, OWN_DATA_KEYS)) else "digits"
    )
    """A named data set, in place of your own: `digits` if there is neither."""
    dir: str = "data"
    """Where a named data set's files are, or go."""
    partition: Literal["contiguous", "sorted", "iid", "dirichlet", "shards"] = "sorted"
    """How the training data is dealt to the clients. For data of your own it is `iid`."""
    alpha: Rate = 0.5
    """The `dirichlet` partition's concentration: the smaller, the fewer clients share a class."""
    labels_per_client: AtLeastOne = 2
    """How many classes each client holds under the `shards` partition."""
    reference_size: Count | None = None
    """Test examples that become the server's reference set: 500, or a third of a small test set."""
    validation_size: Count = 0
    """Training examples set aside, for choosing settings without touching the test set."""
    public_size: Count | None = None
    """Training examples that become FedTA's public set: 5,000, or a fifth of a small set."""
    augment: bool = False
    """Train on random crops of images, and mirror all but digits."""
    label: str | Annotated[Names, Field(min_length=1, max_length=limits.MAX_CLASSES)] | None = None
    """The column or array of the labels: `label` if left out. A list is a regression's outputs."""
    event: str | None = None
    """For `survival`, the column that is 1 if the event came at the time in `label`, else 0."""
    sheet: str | None = None
    """The sheet to read, where a workbook has several with data."""
    day_first: bool | None = None
    """Whether 03/04/2025 is 3 April, in a file where no date shows its order."""
    text: str | None = None
    """A table's column of free text: the only input, or what a `language-model` learns to write."""
    prompt: str | None = None
    """For `language-model`, the column of the prompts that `text` answers."""
    max_tokens: Annotated[int, Field(ge=8, le=1_000_000)] | None = None
    """The length at which a text is cut off: what the model can take, up to 512."""
    task: Annotated[str, one_of("task", "auto", *TASKS)] = "auto"
    """`survival`, `language-model`, `counts`, `multi-label`, `segmentation`, or what `auto` tells
    apart: `classification`, `regression`."""
    classes: Annotated[Names, Field(min_length=2)] | None = None
    """All the classes, where the server's data lacks some. For multi-label, the labels' names."""
    positive: Annotated[str, BeforeValidator(str)] | None = None
    """Which of two classes F1 and average precision are about: a rare one, or else the last."""
    categories: dict[str, Names] = {}
    """All the values of a column, or `[]` to take those of the server's data as categories."""
    ignore: list[str] = []
    """Columns to leave out, such as identifiers."""
    keep: list[str] = []
    """Columns to learn from although they look like identifiers, names or groups."""
    group: str | None = None
    """The column, such as a patient's id, whose rows stay together. Left out, it is looked for."""
    group_pattern: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    """A regular expression for the part of that value, or of an image's name, that is the group."""
    split_by: str | None = None
    """In place of `partition`: a column, such as the site, with one value per simulated client."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The share of `path` that is held out when there is no `test`."""
    standardise: bool = True
    """Scale your inputs to mean 0 and deviation 1, as measured on the server's own data."""
    fill_missing: bool = False
    """Take a table's empty number as its column's mean, and an empty category as none."""
    drop_unlabelled: bool = False
    """Leave out a table's rows that have no label."""
    pixel_bits: Annotated[int, Field(ge=8, le=31)] | None = None
    """The depth of images with more than 8 bits. Left out, it is what the server's images need."""
    image_size: Annotated[int, Field(ge=4, le=2048)] | None = None
    """The side that your images are resized to: a pretrained model's own, or up to 64."""

    @property
    def locations(self) -> dict[str, str]:
        """The user's own files by key, but for those of `sites`."""
        keys = ("path", "test", "reference", "validation", "public")
        given = {key: getattr(self, key) for key in keys}
        return {key: location for key, location in given.items() if location is not None}

    @property
    def server_has_its_own(self) -> bool:
        """Whether neither the test set nor the reference set is split off from `path`."""
        return self.test is not None and self.reference is not None

    @property
    def named_task(self) -> str:
        """`task`, or the one that other keys imply. It is `auto` if only the labels can tell."""
        implied = {
            "survival": self.event,
            "language-model": self.prompt,
            "regression": self.targets,
        }
        return next(filter(implied.get, implied), "auto") if self.task == "auto" else self.task

    @property
    def targets(self) -> list[str] | None:
        """The names of a regression's several outputs."""
        return self.label if isinstance(self.label, list) else None

    @property
    def label_name(self) -> str | None:
        """The one column or array of labels. A language model's are the texts that it writes."""
        if self.named_task == "language-model":
            return self.text
        return None if isinstance(self.label, list) else self.label

    @model_validator(mode="after")
    def _keys_suit_the_task(self) -> Self:
        task = self.named_task
        if self.name is not None and task in ("survival", "language-model", "counts"):
            raise Problems(("task", f"{task} takes data of your own; give data.path or data.sites"))
        if self.classes and task in ("regression", "counts", "survival", "language-model"):
            raise Problems(("classes", f"the task {task} has none"))
        if self.targets and task not in ("regression", "counts"):
            cure = "; list the columns in data.classes" * (task == "multi-label")
            raise Problems(("label", f"is a list, which means a regression, not {task}{cure}"))
        for key, needed in [("event", "survival"), ("prompt", "language-model")]:
            if getattr(self, key) is not None and task != needed:
                raise Problems((key, f"is for the task {needed}, not {task}"))
            if getattr(self, key) == (self.label_name or "label"):
                raise Problems((key, "must be a column of its own"))
        if task == "language-model" and (self.label or not self.text):
            cure = "name the column to write in data.text, and any prompts in data.prompt"
            raise Problems(("label" if self.label else "text", f"for a language model, {cure}"))
        return self

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.sites is not None and (self.name or self.path or self.split_by):
            raise Problems(("sites", "takes the place of data.name, data.path and data.split_by"))
        if self.name is not None and self.locations:
            key = next(iter(self.locations))
            raise Problems((key, "cannot go with a named data set; give data.path or data.test"))
        if self.name is not None and self.split_by:
            raise Problems(("split_by", "takes a column of the table in data.path"))
        return self

    @field_validator("group_pattern")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"is no regular expression: {error}") from None
