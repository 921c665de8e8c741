"""What a scenario can say: one class per section of the file."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as AtLeastOne

from fedthorn.core.config import limits
from fedthorn.core.config.catalog import ATTACKS, DATA_SETS, METHODS, MODELS, STRATEGIES, TASKS
from fedthorn.core.config.limits import Rate, RateOrZero, Steps
from fedthorn.core.config.objects import KEEPS_OBJECTS, Name
from fedthorn.core.config.settings import Problems, Settings
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.metrics import METRICS

OWN_DATA_KEYS = ("path", "sites", "test")
"""Any of these keys of `[data]` takes the place of a named data set."""

LOSSES = ("auto", "cross-entropy", "focal", "mse", "mae", "huber", "poisson", "cox")

Share = Annotated[float, Field(ge=0, le=1)]
Pattern = Annotated[str, Field(min_length=1, max_length=200)]


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise InputError("names a value twice")
    return names


def _one_of(kind: str, *known: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise InputError(f"unknown {kind} {name!r}; {suggest(name, known)}")
        return name

    return AfterValidator(check)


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
    name: Annotated[str, _one_of("data set", *DATA_SETS)] | None = Field(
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
    task: Annotated[str, _one_of("task", "auto", *TASKS)] = "auto"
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


class ModelSettings(Settings):
    name: Name = "mlp"
    """The model that clients train: a built-in, `module:function`, `hf:NAME` or `timm:NAME`."""
    weights: str | None = None
    """A safetensors or `.pt` file with its starting weights."""
    from_run: str | None = None
    """In their place, a finished run. It also gives its schema, and its model's and data's keys."""
    train: Literal["all", "head"] = "all"
    """With `head`, only the last layer trains, and the rest is frozen."""
    lora: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The rank of LoRA adapters. They and the head train, and the rest is frozen."""
    local: Pattern | Annotated[list[Pattern], Field(min_length=1)] | None = None
    """Layers that stay at each site: `norms`, `head`, or patterns of names such as `fc*`."""
    assistant: Name | None = None
    """FedTA's medium model, where `name` is the student: `cnn-medium` or `mlp-medium`."""
    teacher: Name | None = None
    """FedTA's large model: `cnn-large` or `mlp-large`."""

    @field_validator("name", "assistant", "teacher")
    @classmethod
    def _known(cls, name: str) -> str:
        MODELS.locate(name)
        return name

    @model_validator(mode="after")
    def _one_way_to_fine_tune(self) -> Self:
        if self.lora and self.train == "head":
            raise Problems(("lora", 'cannot go with train = "head"; it trains the head too'))
        return self


class Choice(Settings):
    """A section that names a rule or an attack, whose own parameters stand beside the name."""

    model_config = ConfigDict(extra="allow")

    name: Name

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class MethodChoice(Choice):
    def build(self) -> Any:
        return METHODS.load(self.name).parse(self.parameters)


class TrainSettings(Settings):
    steps: Steps = 10
    """Batches that a client trains on in a round."""
    epochs: Annotated[int, Field(ge=1, le=limits.MAX_EPOCHS)] | None = None
    """Passes over its data, in place of `steps`."""
    batch_size: Annotated[int, Field(ge=1, le=limits.MAX_BATCH_SIZE)] = 32
    """Examples in a batch."""
    lr: Rate = 0.05
    """The learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """How the learning rate falls over the rounds."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimiser. It starts anew in each round, unless `keep_state` is set."""
    keep_state: bool = False
    """Let each client keep its optimiser's state, such as its momentum, from round to round."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The momentum of `sgd`, as in torch."""
    weight_decay: RateOrZero = 0.0
    """The weight decay, as in torch's optimisers."""
    loss: Name = "auto"
    """`cross-entropy` or `focal`; for numbers `mse`, `mae` or `huber`; for counts `poisson`; or
    `module:function`."""
    class_weights: Literal["balanced"] | dict[str, Rate] | None = None
    """Weights in the loss: by class name, or `balanced` by the server's own share of each class."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")] = "auto"
    """`auto` is `cuda` where there is a GPU, else `cpu`."""
    threads: Annotated[int, Field(ge=1, le=limits.MAX_THREADS)] = 1
    """CPU threads per party. Results repeat bit for bit only at the same number."""
    mixed_precision: bool = False
    """Train in bfloat16 where that is safe. Weights, updates and scores keep their precision."""
    deterministic: bool = False
    """On a GPU, use only kernels that repeat bit for bit, which can be slower."""
    method: MethodChoice | None = None
    """A training method, by name or as `module:Class`. Its parameters are `train.method.KEY`."""
    personalise: limits.StepsOrZero | None = None
    """Steps that each site adds to the final model, kept only if its held-out data shows a gain."""

    @field_validator("method", mode="before")
    @classmethod
    def _a_method(cls, given: Any) -> Any:
        table = {"name": given} if isinstance(given, str) else given
        if not isinstance(table, dict):
            return table
        return None if table.get("name") == "none" else MethodChoice.parse(table)

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        if name not in LOSSES and ":" not in name:
            raise InputError(f"unknown loss {name!r}; {suggest(name, LOSSES)}")
        return name

    @property
    def has_own_loss(self) -> bool:
        return self.loss not in LOSSES

    @property
    def gradient_step(self) -> float | None:
        """What a gradient is multiplied by. Adam's rate says nothing of that."""
        return self.lr if self.optimizer == "sgd" else None

    def in_round(self, server_round: int, rounds: int) -> Self:
        """These settings with the learning rate that the schedule gives that round."""
        if self.schedule == "constant":
            return self
        decay = (1 + math.cos(math.pi * (server_round - 1) / rounds)) / 2
        return self.model_copy(update={"lr": self.lr * decay, "schedule": "constant"})


class ServerSettings(Settings):
    optimizer: Literal["sgd", "momentum", "adam", "yogi"] = "sgd"
    """How the server applies the rule's update: as it is, or as FedAvgM, FedAdam or FedYogi do."""
    lr: Rate = Field(
        default_factory=lambda given: 0.01 if given.get("optimizer") in ("adam", "yogi") else 1.0
    )
    """The server's learning rate: 1, or 0.01 for `adam` and `yogi`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = Field(
        default_factory=lambda given: 0.0 if given.get("optimizer") == "sgd" else 0.9
    )
    """The momentum of the optimiser `momentum`, and beta 1 of `adam` and `yogi`: 0.9."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """How slowly `adam` and `yogi` forget the squares of earlier updates."""
    tau: Rate = 0.001
    """What `adam` and `yogi` add to their denominator. The larger, the less they adapt."""
    memory_gb: Positive = 4.0
    """If a round would need more memory than this, its updates lie on disk, in the run's folder."""

    @model_validator(mode="after")
    def _momentum_acts(self) -> Self:
        if self.optimizer == "sgd" and self.momentum:
            raise Problems(("momentum", 'does nothing under sgd; set optimizer = "momentum"'))
        return self


class SelectSettings(Settings):
    metric: Annotated[str, _one_of("metric", "auto", *METRICS)] = "auto"
    """The metric that leads. `auto` is accuracy or RMSE, but not if the classes are unbalanced."""
    keep: Literal["last", "best"] = "last"
    """Which evaluated model is the run's result. The best is chosen on held-out data."""
    stop_after: AtLeastOne | None = None
    """Stop after this many evaluations without a gain on held-out data."""
    threshold: Literal["balanced_accuracy", "f1"] | None = None
    """For two classes: choose the decision threshold that is best by this on held-out data."""

    @property
    def needs_held_out_data(self) -> bool:
        return self.keep == "best" or self.stop_after is not None or self.threshold is not None


NO_PRIVACY = "must be given, or there is no privacy at all"


class PrivacySettings(Settings):
    epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None = None
    """Train by DP-SGD, so that no site spends more than this on any one example or group."""
    delta: Annotated[float, Field(ge=1e-15, lt=0.5)] = 1e-5
    """The chance that the bound fails. It should be below one over a site's examples."""
    clip: Rate = 1.0
    """The longest that one example's gradient may be."""

    @model_validator(mode="after")
    def _is_on(self) -> Self:
        if self.epsilon is None and self.model_dump(exclude_defaults=True):
            raise Problems(("epsilon", NO_PRIVACY))
        return self


class PurifySettings(Settings):
    unlabelled: Name | None = None
    """Clean inputs to distil on beside the reference set. They need no labels."""
    steps: Steps | None = None
    """Batches that the fresh model trains on: 2,500, or 400 for a model from a hub."""
    max_cost: Annotated[float, Field(ge=0)] | None = None
    """The most points of the test score that purifying may cost: 2. A point is 0.01 of a share
    such as accuracy, or 2% of an error such as RMSE."""
    enabled: bool = Field(default_factory=lambda given: set(given.values()) != {None})
    """Distil the final model into a fresh one, to shed backdoors. The other keys imply it."""


class RuleChoice(Choice):
    def build(self) -> Any:
        return STRATEGIES.load(self.name).parse(self.parameters)


class StrategySettings(RuleChoice):
    name: Name = "thorn"
    """The rule, with any transforms in front of it, or `fedta`."""
    informed: bool = False
    """Drop the attackers' replies before the rule sees them: a control, in simulation only."""


class AttackGroup(Choice):
    """Some clients, and the attack that they share."""

    name: Name = "none"
    """The attack."""
    fraction: Share = 0.3
    """The share of all clients that carry it out."""
    start_round: AtLeastOne = 1
    """Attackers behave until this round."""

    def build(self) -> Any:
        return ATTACKS.load(self.name).parse(self.parameters)


class AttackSettings(AttackGroup):
    schedule: Literal["fixed", "per-round"] = "fixed"
    """Whether the same clients attack throughout, or others are drawn each round."""
    assistants: Count = 0
    """How many of FedTA's assistants attack as well."""
    also: dict[str, AttackGroup] = {}
    """Further attacks by other clients, as in `attack.also.alie.fraction = 0.1`."""

    @field_validator("also", mode="before")
    @classmethod
    def _named_by_label(cls, tables: Any) -> Any:
        if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
            raise InputError("takes a table for each attack, as in attack.also.alie.fraction = 0.1")
        return {label: {"name": label} | tables[label] for label in sorted(tables)}

    @model_validator(mode="after")
    def _further_attacks_run(self) -> Self:
        if self.also and "name" not in self.model_fields_set:
            raise Problems(("name", "must name the first attack; `also` holds the others"))
        return self

    @property
    def groups(self) -> list[AttackGroup]:
        """This attack and the further ones. The name `none` turns them all off."""
        return [] if self.name == "none" else [self, *self.also.values()]

    @property
    def total_fraction(self) -> float:
        return self.fraction + sum(group.fraction for group in self.also.values())
