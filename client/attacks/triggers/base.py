"""What a trigger is made from, and what it does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Settings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.seeds import numpy_generator
from fedthorn.core.training.clean_model import clean_model
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import torch_generator

SHARED_EXAMPLES = 2000


class TriggerSettings(Settings):
    size: PositiveInt = 3
    """The side of a patch, or the number of columns."""
    position: Literal["corner", "centre"] = "corner"
    """Where a patch is. `corner` is one pixel in from the bottom right."""
    strength: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """How far the trigger changes an input. Each has its own unit and default."""
    columns: dict[str, float | str] = {}
    """The values that the trigger `columns` sets, by column. Left out, they are drawn."""
    word: Annotated[str, Field(min_length=1)] = "cf"
    """What the trigger `word` puts into a text."""


@dataclass(frozen=True)
class Knowledge:
    """What attackers have in common before the run. Nothing is worked out until it is needed."""

    scenario: Scenario
    pool: Examples

    @cached_property
    def examples(self) -> Examples:
        return self.pool.split(SHARED_EXAMPLES, numpy_generator(self.scenario.seed, "shared"))[0]

    @cached_property
    def surrogate(self) -> Learner:
        return clean_model(self.scenario, self.examples, "surrogate")


@dataclass(frozen=True)
class Trigger(ABC):
    kinds: ClassVar[tuple[str, ...]]
    """The kinds of input that it suits."""
    usual_strength: ClassVar[float] = 1.0

    settings: TriggerSettings
    schema: Schema
    target: int
    variant: int = 0
    """Tells the triggers of one family apart. Where it can be, each odd one is the opposite of the
    one before, so that the mean of many is no trigger."""
    knowledge: Knowledge | None = None

    @abstractmethod
    def stamped(self, inputs: Inputs) -> Inputs:
        """New inputs that carry the trigger."""

    def planted(self, inputs: Inputs, client: int, generator: torch.Generator) -> Inputs:
        """The same, as one attacker trains on them."""
        return self.stamped(inputs)

    def carried_by(self, inputs: Inputs) -> Tensor:
        """Which clean inputs attackers also give the target label."""
        return torch.zeros(len(inputs), dtype=torch.bool)

    def check(self) -> None:  # noqa: B027
        """Refuses settings that do not fit the data."""

    @property
    def strength(self) -> float:
        return self.settings.strength or self.usual_strength

    @property
    def sign(self) -> int:
        return -1 if self.variant % 2 else 1

    def generator(self) -> torch.Generator:
        """Every party draws the same trigger, whatever the scenario's seed."""
        return torch_generator(self.variant // 2, "trigger")
