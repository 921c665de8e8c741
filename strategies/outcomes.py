"""What became of each client in a round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fedthorn.core.tasks.base import finite
from fedthorn.core.wire.messages import DRILL, EPSILON
from fedthorn.strategies.rules.base import Verdict


@dataclass(frozen=True)
class Outcome:
    """What became of one sampled client."""

    id: int
    weight: float = 0.0
    reason: str | None = None
    """Why it was refused, or `None` if it was accepted."""
    scores: Mapping[str, float | None] = field(default_factory=dict)
    standing: str | None = None
    """What the rule makes of its conduct so far, if it remembers clients."""
    admitted: bool = True
    """Whether its reply passed the gate, and so reached the rule."""
    drill: bool = False
    """Whether it says that its operator told it to attack. No rule sees this."""
    epsilon: float | None = None
    """The privacy that it says it has spent so far."""

    def with_claims(self, figures: Mapping[str, float]) -> Self:
        return replace(self, drill=DRILL in figures, epsilon=figures.get(EPSILON))


def outcomes_of(clients: Sequence[int], verdict: Verdict) -> list[Outcome]:
    """The outcomes of the clients whose updates the rule judged, in the order of its rows."""
    rows = range(len(clients))
    if verdict.update is None:
        shares = [0.0 for _ in rows]
    elif verdict.weights is None:
        kept = len(clients) - len(verdict.reasons)
        shares = [0.0 if row in verdict.reasons else 1 / kept for row in rows]
    else:
        shares = verdict.weights.tolist()
    scores = {name: values.tolist() for name, values in verdict.scores.items()}
    return [
        Outcome(
            clients[row],
            shares[row],
            verdict.reasons.get(row),
            {name: finite(values[row]) for name, values in scores.items()},
            verdict.standings[row] if verdict.standings else None,
        )
        for row in rows
    ]
