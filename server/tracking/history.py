"""A run folder as the curves and facts that a tracker shows."""

import math
import re
import time
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fedthorn.core.config.stored import stored_values
from fedthorn.core.files import parse_json
from fedthorn.core.text import visible
from fedthorn.server.comparison import FIGURES
from fedthorn.server.records import ROUND_LINE, RoundRecord
from fedthorn.server.run_folder import RunFolder

MOST_SITES = 50
"""In a larger federation no site gets curves of its own: nobody could read so many charts."""
LONGEST_WORD = 60
EVERY_ROUND = "seconds"
"""A curve that has a point in each round, and whose values no other run shares."""
_FLOAT32 = 2**-23


@dataclass(frozen=True)
class Step:
    round: int
    elapsed: float
    """The `seconds` of all rounds so far. Unlike the time of sending, it is the same each time."""
    values: Mapping[str, float]
    """By curve."""


class History:
    """What a run folder held when it was last read."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.steps: list[Step] = []
        self._bytes_read = 0
        self._epsilon = 0.0

    def read(self) -> None:
        """The files in the reverse of the order that a run writes them, so none is behind."""
        folder = self.folder
        summary, end = folder.summary_if_any(), folder.rounds_file.stat().st_size
        names, settings = folder.roster().names, stored_values(folder.scenario_file)
        settings.pop("server_seed", None)

        self.figures = dict(_numbers({name: summary.get(name) for name in FIGURES}))
        """Of the model that the run kept, which need not be the last. Empty until it finishes."""
        self.hashes: dict[str, str] = {"model_sha256": summary["model_sha256"]} if summary else {}
        self.settings = {key: visible(str(value)) for key, value in settings.items()}
        self._shows_sites = settings["federation.clients"] <= MOST_SITES
        self.names = {site: visible(name) for site, name in names.items() if self._shows_sites}
        for record in self._new_rounds(end):
            elapsed = self.elapsed + record.seconds
            self.steps.append(Step(record.round, elapsed, dict(_numbers(self._curves(record)))))

    @property
    def elapsed(self) -> float:
        return self.steps[-1].elapsed if self.steps else 0.0

    def includes(self, number: int, seconds: float) -> bool:
        """Whether a tracker's last round is one of these, and not that of a copy or another run."""
        ours = (step.values[EVERY_ROUND] for step in self.steps[number - 1 : number])
        return not number or any(math.isclose(one, seconds, rel_tol=_FLOAT32) for one in ours)

    def likely_start(self) -> float:
        """When the run would have begun, had it done nothing but its rounds until now."""
        return time.time() - self.elapsed

    def _new_rounds(self, end: int) -> Iterator[RoundRecord]:
        with (path := self.folder.rounds_file).open("rb") as file:
            file.seek(self._bytes_read)
            while (line := file.readline(max(0, end - self._bytes_read))).endswith(b"\n"):
                yield parse_json(line, ROUND_LINE, str(path))
                self._bytes_read += len(line)

    def _curves(self, record: RoundRecord) -> dict[str, Any]:
        clients = record.clients
        self._epsilon = max([self._epsilon, *(one.epsilon or 0 for one in clients)])
        return {
            **record.figures,
            **record.model_dump(include={EVERY_ROUND, "bytes_up", "bytes_down", "clock"}),
            "epsilon": self._epsilon or None,
            "clients": {
                "accepted": sum(one.reason is None for one in clients),
                "refused": sum(one.refused for one in clients),
                "absent": sum(one.absent for one in clients),
            },
            "sites": self._of_sites(record) if self._shows_sites else None,
            "assistants": {str(one.id): {"weight": one.weight} for one in record.assistants},
        }

    def _of_sites(self, record: RoundRecord) -> dict[str, Any]:
        """The id keeps apart the names that a curve's name cannot tell apart."""
        facts = {one.id: {"weight": one.weight, "epsilon": one.epsilon} for one in record.clients}
        for said in record.figures.get("sites", ()):
            facts[said["id"]] = facts.get(said["id"], {}) | said | {"id": None}
        return {
            f"{site}-{self.names[site]}" if site in self.names else str(site): own
            for site, own in facts.items()
        }


def plain_word(text: str) -> str:
    """As it can stand between the slashes of a key. MLflow takes no other characters there."""
    composed = unicodedata.normalize("NFC", text)
    return re.sub(r"[^\w. -]|^\.|^$", "_", composed)[:LONGEST_WORD]


def _numbers(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{plain_word(name)}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{plain_word(name)}", float(value)
