"""What a round is told, beside the weights."""

from collections.abc import Collection
from dataclasses import dataclass

from fedthorn.core.config.sections import PrivacySettings, TrainSettings


@dataclass(frozen=True)
class RoundPlan:
    """All that differs from one round to the next, but for the weights and the replies."""

    number: int
    seed: int
    """The seed of the rule's random choices."""
    train: TrainSettings | None = None
    """How the clients train, if that is known."""
    attackers: Collection[int] = ()
    """Clients whose replies are dropped unseen. Only controls have any."""
    uploads: int = 1
    """How many updates a client may expect to be asked for in all."""
    privacy: PrivacySettings | None = None
    participation: float = 1
    """The share of all clients that a round samples."""
    may_go_back: bool = False
    """Whether the round's result is the whole model, so that a rule can undo earlier rounds."""
