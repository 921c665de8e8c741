"""FedTA's parameters in a scenario."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from fedthorn.core.catalog import STRATEGIES, Catalog
from fedthorn.core.limits import MAX_EPOCHS, Rate, StepsOrZero
from fedthorn.core.scenario import TWO_TIERS, Choice, Seats, Share
from fedthorn.core.scenario_file import fill_choice
from fedthorn.core.settings import Problems, Settings
from fedthorn.strategies.rules.base import Rule

TierRule = Annotated[Choice, Field(default="fedavg", validate_default=True)]


class Plan(Settings):
    """Two tiers: a large teacher, assistants in the middle, and small students on the devices."""

    catalog: ClassVar[Catalog] = STRATEGIES

    form: Literal["nested", "paper"] = "nested"
    """`nested` shares one student and builds it into the larger models; `paper` only distils."""
    public_only: bool = False
    """A control: the same models and steps, with no devices."""
    assistant_rule: TierRule
    """How an assistant merges its devices' updates: `fedavg`, or any rule with its parameters."""
    server_rule: TierRule
    """How the server merges the assistants' updates."""
    warmup_epochs: Annotated[int, Field(ge=0, le=MAX_EPOCHS)] = Field(
        default_factory=lambda given: 5 if given.get("form") == "paper" else 2
    )
    """On the public set before round 1: 5 for the paper's teacher, 2 for all three when nested."""
    teacher_steps: StepsOrZero = 28
    """Public batches a round in which the teacher learns from the assistant model."""
    handdown_steps: StepsOrZero = 12
    """Those in which the assistant model learns from the teacher."""
    assistant_steps: StepsOrZero = 4
    """Those in which each assistant's model learns from its devices' merged student."""
    student_steps: StepsOrZero = 30
    """Those in which the student learns: on the server if nested, else from each assistant."""
    public_lr: Rate = 0.02
    """For all of these. It falls to 0 over the run, as a cosine."""
    augment_public: bool = True
    """Crop and mirror public images."""
    temperature: Rate = 2.0
    """Of the soft labels."""
    soft_share: Share = 0.5
    """Their share in the loss, beside the true labels."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """Of the nested student, over the devices' updates."""
    stride: Share = 0.1
    """How far its weight matrices move in a round, as a share of their size. 0: plain momentum."""

    @field_validator("assistant_rule", "server_rule", mode="before")
    @classmethod
    def _a_rule(cls, given: Any, info: ValidationInfo) -> Choice:
        choice = Choice.parse(given if isinstance(given, dict) else {"name": given})
        if choice.name == TWO_TIERS:
            raise Problems(("name", "must be a rule"))
        if not isinstance(seats := info.context, Seats):
            return choice  # filled in already; a party loads only the rule that it runs
        return fill_choice(
            choice, STRATEGIES, seats.above if info.field_name == "server_rule" else seats
        )


def build_rule(choice: Choice) -> Rule:
    rule: Rule = STRATEGIES.load(choice.name).parse(choice.parameters)
    return rule
