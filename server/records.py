"""What the files of a run folder must hold to count as whole, and what its rounds come to."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from fedthorn.core.wire.outcomes import FLAGGED, Hiding, Outcome, Tiers, TrackRecord, Trial

Record = dict[str, Any]


class Stored(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="allow")


class RoundRecord(Stored):
    """A finished round: one line of `rounds.jsonl`."""

    round: int
    seconds: float
    bytes_up: int
    bytes_down: int
    clients: list[Outcome]
    note: str | None = None
    """Why the model stayed as it was, if it did."""
    note_code: str | None = None
    tiers: Tiers | None = None
    secure: Hiding | None = None
    trial: Trial | None = None
    back_to: int | None = None
    """If the model was taken back, the last round that stands."""
    clock: float | None = None
    """The simulated time at its end, where the sites' speeds are simulated."""

    @property
    def figures(self) -> Record:
        """The line's other keys: the metrics, `validation` and so on. Empty if not evaluated."""
        return self.model_extra or {}

    @property
    def assistants(self) -> Sequence[Outcome]:
        return self.tiers.assistants if self.tiers else []

    def as_dict(self) -> Record:
        unset = {name for name in RoundRecord.model_fields if getattr(self, name) is None}
        return self.model_dump(exclude=unset)

    def line(self) -> bytes:
        return f"{json.dumps(self.as_dict(), allow_nan=False)}\n".encode()


ROUND_LINE = TypeAdapter(RoundRecord)


class SummaryKeys(Stored):
    """Those of `summary.json` that its readers rely on."""

    format: int
    rounds: int
    loss: float | None
    model_sha256: str


class DataFinding(Stored):
    text: str
    serious: bool


class Roster(Stored):
    """`clients.json`."""

    simulated: bool
    names: dict[int, str]
    labels: Sequence[Sequence[int]]
    """Each client's examples by class, which only a simulation knows."""
    model: str | None = None
    """The model's signature, which covers its frozen weights."""
    start: str | None = None
    """The hash of the earlier run's model that it started from."""
    data: Mapping[str, str] = {}
    """The fingerprint of each set."""
    findings: Sequence[DataFinding] = ()


class Sample(Stored):
    """The leading metric on some test examples, and on each bootstrap sample of them."""

    value: float | None
    examples: int
    resampled: list[float | None]


class Samples(Stored):
    """`bootstrap.json`."""

    metric: str
    models: dict[str, dict[str, Sample]]
    """By model, and then for `all` the test set and for each site's part of it."""


def of_model(figures: Record, name: str) -> Record:
    """One model's figures. Only a run with several has them under `models`."""
    own: Record = figures.get("models", {}).get(name, figures)
    return own


def flagged_in(rounds: Iterable[Iterable[Outcome]]) -> list[int]:
    """The clients that a rule holds to be bad, or else that were refused more often than not."""
    by_client: dict[int, TrackRecord] = defaultdict(TrackRecord)
    for clients in rounds:
        for client in clients:
            by_client[client.id].add(client)
    return sorted(client for client, one in by_client.items() if one.standing == FLAGGED)
