"""What became of each party in a round. It needs no torch, and nor do a run folder's readers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedthorn.core.wire.reasons import ABSENT, BLAMELESS, code_in_old_format

FLAGGED, DOUBTED, UNPROVEN, TRUSTED = "flagged", "doubted", "unproven", "trusted"


@dataclass(frozen=True)
class Outcome:
    """What became of one sampled client."""

    id: int
    weight: float
    reason: str | None
    """Why its update went unused, as a sentence to show, or `None` if it was accepted."""
    code: str | None = None
    """The same for programs. Reasons of one kind share it, whatever their figures."""
    scores: Mapping[str, float | None] = field(default_factory=dict)
    standing: str | None = None
    """What the rule makes of its conduct so far, if it remembers clients."""
    admitted: bool = True
    """Whether its reply passed the gate, and so reached the rule."""
    drill: bool = False
    """Whether it says that its operator told it to attack. No rule sees this."""
    epsilon: float | None = None
    """The privacy that it says it has spent so far."""
    age: int = 0
    """For a late update, how many rounds before this one its model was sent."""

    def __post_init__(self) -> None:
        # An old run folder, or an assistant's report, may hold one of the two without the other.
        if (self.reason is None) != (self.code is None):
            code = None if self.reason is None else code_in_old_format(self.reason)
            object.__setattr__(self, "code", code)

    @property
    def absent(self) -> bool:
        """Whether it did not reply in time, or had no examples or no privacy budget."""
        return self.code in ABSENT

    @property
    def refused(self) -> bool:
        """Whether the reason speaks against the update."""
        return self.code is not None and self.code not in BLAMELESS


@dataclass
class TrackRecord:
    """What one client's outcomes so far come to."""

    updates: int = 0
    refusals: int = 0
    rules_word: str | None = None

    def add(self, outcome: Outcome) -> None:
        if outcome.standing:
            self.rules_word = outcome.standing
        elif outcome.refused and self.rules_word != FLAGGED:
            self.rules_word = None  # the rule has not seen what the gate refused
        self.updates += not outcome.absent
        self.refusals += outcome.refused

    @property
    def standing(self) -> str | None:
        # A few updates that pass at the end do not clear a client whom the rule still doubts.
        is_mostly_refused = 2 * self.refusals > self.updates
        is_uncleared = self.rules_word in (None, DOUBTED)
        return FLAGGED if is_mostly_refused and is_uncleared else self.rules_word


@dataclass(frozen=True)
class AssistantOutcome(Outcome):
    note: str | None = None
    """Why it says that its student stayed as it was, if it did."""


@dataclass(frozen=True)
class Traffic:
    bytes_up: int
    bytes_down: int


@dataclass(frozen=True)
class Hiding:
    """What the server got from the helper in a round of secure aggregation."""

    numbers: int
    """How many it learnt of each admitted update."""
    summed: bool
    bytes_up: int
    bytes_down: int


@dataclass(frozen=True)
class Trial:
    """What a bloc of clients was found to teach: that an offset in the inputs gives `target`."""

    clients: list[int]
    target: int
    explained: float
    """The cosine between the bloc's summed update and that lesson."""
    obeyed: float
    """The share of other classes' examples that it turns, beyond that in the server's own model."""
    obeyed_at_half: float
    """The same for half of the offset."""
    falsity: float
    """By how many standard errors the update draws those to the target more than its own."""
    confirmed: bool
    """Whether that makes it a backdoor."""
    convicted: list[int]
    """Those of the bloc whose own uploads show it."""


@dataclass(frozen=True)
class Tiers:
    """What a round with assistants has beside its devices' outcomes."""

    assistants: list[AssistantOutcome]
    assistant_models: list[Outcome]
    server: Traffic
    devices: Traffic
