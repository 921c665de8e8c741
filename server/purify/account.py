"""What purifying cost and changed, for the terminal and the report. It needs no torch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedthorn.core.metrics import METRICS, OF_ATTACKS, SHOWN, Metric, leading_metric

Summary = Mapping[str, Any]
Pair = tuple[str, Metric, float | None, float | None]
MOST_CLASSES = 3
NOTABLE = 0.02
"""A class whose recall moved by less is not named."""


def purification(summary: Summary) -> list[str]:
    if "not_purified" in summary:
        return [f"no: {why_not(summary)}"]
    if "purified" not in summary:
        return []
    changes = [
        f"{title} from {shown.text(before)} to {shown.text(after)}"
        for title, shown, before, after in before_and_after(summary)
    ]
    return [*effort(summary), *changes]


def why_not(summary: Summary) -> str:
    cost, allowed = (summary["not_purified"][key] for key in ("cost", "max_cost"))
    if cost is None:
        return "the fresh model's loss on the test set is not finite"
    lost = f"{math.ceil(10 * cost) / 10:g} points of {SHOWN[leading_metric(summary)].title}"
    return f"the fresh model loses {lost}, and purify.max_cost allows {allowed:g}"


def effort(summary: Summary) -> list[str]:
    facts = summary["purified"]
    pools = [f"{facts[name]:,} {name}" for name in ("reference", "unlabelled") if facts[name]]
    lines = [f"distilled on {' and '.join(pools)} examples in {facts['seconds']:.1f} s"]
    if facts["changed"] is not None:
        lines.append(f"{facts['changed']:.1%} of the test set's predictions changed")
    return lines


def before_and_after(summary: Summary) -> Iterator[Pair]:
    """The leading metric, the attacks' figures, and the classes whose recall moved most."""
    before = summary["purified"]["before"]
    for name in (leading_metric(summary), *OF_ATTACKS):
        if name in before:
            yield SHOWN[name].title, SHOWN[name], before[name], summary[name]
    old, new = before.get("recall", {}), summary.get("recall", {})
    moves = {label: abs(new[label] - old[label]) for label in old}
    for label in sorted(moves, key=moves.__getitem__, reverse=True)[:MOST_CLASSES]:
        if moves[label] >= NOTABLE:
            yield f"recall of class {label}", METRICS["accuracy"], old[label], new[label]
