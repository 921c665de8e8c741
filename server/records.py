"""What the files of a run folder must hold to count as whole, and what its rounds come to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from fedthorn.core.files import parse_json
from fedthorn.core.wire.reasons import ABSENT, FLAGGED, UNPROVEN, is_refusal

Record = dict[str, Any]


class Required(BaseModel):
    """The keys that readers rely on. There are others."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def read(cls, content: bytes | str, origin: object) -> Record:
        parse_json(content, _adapter(cls), str(origin))
        return parse_json(content, _ANY_RECORD, str(origin))


class OutcomeKeys(Required):
    id: int
    weight: float
    reason: str | None


class RoundKeys(Required):
    round: int
    seconds: float
    bytes_up: int
    bytes_down: int
    clients: list[OutcomeKeys]


class SummaryKeys(Required):
    format: int
    rounds: int
    loss: float | None
    model_sha256: str


class RosterKeys(Required):
    simulated: bool
    names: dict[int, str]
    labels: list[list[int]]


class SamplesKeys(Required):
    metric: str
    models: dict[str, dict[str, dict[str, float | list[float | None] | None]]]


_adapter = cache(TypeAdapter)
_ANY_RECORD = TypeAdapter(Record)


def of_model(figures: Record, name: str) -> Record:
    """One model's figures. Only a run with several has them under `models`."""
    own: Record = figures.get("models", {}).get(name, figures)
    return own


def flagged_in(rounds: Iterable[Iterable[Record]]) -> list[int]:
    """The clients that a rule holds to be bad, or else that were refused more often than not."""
    balance: Counter[int] = Counter()
    standings: dict[int, str] = {}
    for clients in rounds:
        for client in clients:
            if client.get("standing"):
                standings[client["id"]] = client["standing"]
            elif is_refusal(client["reason"]) and standings.get(client["id"]) != FLAGGED:
                standings.pop(client["id"], None)  # the rule has not seen what the gate refused
            if client["reason"] not in ABSENT:
                balance[client["id"]] += 1 if is_refusal(client["reason"]) else -1
    standings = {client: FLAGGED for client, excess in balance.items() if excess > 0} | standings
    return sorted(client for client, standing in standings.items() if standing == FLAGGED)


def findings_in(rounds: Sequence[Iterable[Record]]) -> Record:
    """Who is flagged, on what evidence, and of whom the reference set is too small to tell."""
    outcomes = [client for clients in rounds for client in clients]
    refusals = {one["id"]: one["reason"] for one in outcomes if is_refusal(one["reason"])}
    standings = {one["id"]: one["standing"] for one in outcomes if one.get("standing")}
    flagged = flagged_in(rounds)
    return {
        "flagged": flagged,
        "evidence": {client: refusals[client] for client in flagged if client in refusals},
        "unproven": sorted(client for client, said in standings.items() if said == UNPROVEN),
    }
