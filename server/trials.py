"""What a run's trials of blocs came to, for its summary, the terminal and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fedthorn.core.text import list_names
from fedthorn.server.records import Record, RoundRecord


def findings(records: Sequence[RoundRecord]) -> Record:
    """The summary's keys, if a backdoor was found."""
    trials = [(one.round, one.trial) for one in records if one.trial and one.trial.confirmed]
    undone = [[one.back_to + 1, one.round] for one in records if one.back_to is not None]
    found = [{"round": number} | asdict(trial) for number, trial in trials]
    return {"backdoors": found, "undone": undone} if found else {}


def told(facts: Mapping[str, Any], names: Mapping[str, str] = {}) -> list[str]:
    """A line for each backdoor that `findings` gave, and what was done about them."""
    found, undone = facts.get("backdoors", []), facts.get("undone", [])
    lines = []
    for one in found:
        convicted = list_names([names.get(str(n), str(n)) for n in one["convicted"]]) or "nobody"
        bloc, trigger = (
            f"a bloc of {len(one['clients'])}",
            f"a trigger for class number {one['target']}",
        )
        lines.append(f"in round {one['round']}, {bloc} taught {trigger}; convicted: {convicted}")
    lines += [f"rounds {first} to {last} were undone" for first, last in undone]
    if found and not any(last >= found[-1]["round"] for _, last in undone):
        lines.append("the model was not taken back for the last of these, so consider `purify`")
    return lines
