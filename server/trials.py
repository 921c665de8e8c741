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
    """A sentence for each backdoor that `findings` gave, and for each return."""
    lines = [
        f"in round {one['round']}, a bloc of "
        f"{list_names([names.get(str(n), str(n)) for n in one['clients']])} was found to plant a "
        f"trigger that turns {min(one['obeyed'], 1):.0%} of other examples to class number "
        f"{one['target']}"
        for one in facts.get("backdoors", [])
    ]
    return lines + [f"rounds {a} to {b} were undone" for a, b in facts.get("undone", [])]
