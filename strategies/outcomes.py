"""From a rule's verdict and the gate's refusals to each client's outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedthorn.core.tasks.base import finite
from fedthorn.core.wire.messages import DRILL, EPSILON
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import Verdict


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
        _outcome(
            clients[row],
            shares[row],
            verdict.reasons.get(row),
            scores={name: finite(values[row]) for name, values in scores.items()},
            standing=verdict.standings[row] if verdict.standings else None,
        )
        for row in rows
    ]


def not_admitted(client: int, reason: Reason | str) -> Outcome:
    return _outcome(client, 0.0, reason, admitted=False)


def with_claims(outcome: Outcome, figures: Mapping[str, float]) -> Outcome:
    return replace(outcome, drill=DRILL in figures, epsilon=figures.get(EPSILON))


def _outcome(client: int, weight: float, reason: Reason | str | None, **more: Any) -> Outcome:
    if reason is None:
        return Outcome(client, weight, None, **more)
    return Outcome(client, weight, str(reason), Reason.of(reason).code, **more)
