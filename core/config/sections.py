"""What a scenario can say: one class for each section that has no file of its own."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as AtLeastOne

from fedthorn.core.config import limits
from fedthorn.core.config.catalog import ATTACKS, METHODS, MODELS, STRATEGIES
from fedthorn.core.config.limits import Rate, RateOrZero, Steps
from fedthorn.core.config.objects import Name
from fedthorn.core.config.settings import Problems, Settings, one_of
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.metrics import METRICS

LOSSES = ("auto", "cross-entropy", "focal", "mse", "mae", "huber", "poisson", "cox")

Share = Annotated[float, Field(ge=0, le=1)]
Threads = Annotated[int, Field(ge=1, le=limits.MAX_THREADS)]
Pattern = Annotated[str, Field(min_length=1, max_length=200)]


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
    threads: Threads = 1
    """CPU threads per party. Left out, a simulation chooses more for a large model, and stores its
    choice: results repeat bit for bit only at the same number."""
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
    threads: Threads | None = None
    """The server's CPU threads. Left out, they are `train.threads`, or chosen along with those."""

    @model_validator(mode="after")
    def _momentum_acts(self) -> Self:
        if self.optimizer == "sgd" and self.momentum:
            raise Problems(("momentum", 'does nothing under sgd; set optimizer = "momentum"'))
        return self


class SelectSettings(Settings):
    metric: Annotated[str, one_of("metric", "auto", *METRICS)] = "auto"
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
