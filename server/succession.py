"""A run's model beside the one that it started from, in words and rows. It needs no torch."""

from collections.abc import Mapping
from typing import Any

from fedthorn.core.metrics import METRICS
from fedthorn.server.records import of_model

VERDICTS = {1: "better", -1: "worse", 0: "cannot be told from chance"}


def whose(summary: Mapping[str, Any]) -> str:
    old = summary["from_run"]
    return f"the {old['compared_with']} of {old['run']}"


def change(summary: Mapping[str, Any]) -> str:
    """In the leading metric. Both models were scored on the same bootstrap samples."""
    old = summary["from_run"]
    if (difference := old.get("difference")) is None:
        return "undefined"
    shown, ends = METRICS[old["metric"]], old["difference_interval"]
    text = shown.bare(difference, "+") + " points" * shown.in_percent
    return f"{text} (95%: {shown.span(ends)}), {VERDICTS[shown.sign(ends)]}" if ends else text


def rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """A header, each metric, and each class's recall."""
    old = summary["from_run"]
    new = of_model(dict(summary), old["compared_with"])
    table = [["Test", "Before", "After"]]
    for name in dict.fromkeys([old["metric"], *filter(old.__contains__, METRICS)]):
        shown = METRICS[name]
        table.append([shown.title, shown.text(old[name]), shown.text(new.get(name))])
    for name, share in old.get("recall", {}).items() if "recall" in new else ():
        table.append([f"recall of {name}", f"{share:.1%}", f"{new['recall'][name]:.1%}"])
    return table
