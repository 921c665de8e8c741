"""What a finished run comes to."""

from collections.abc import Sequence
from importlib.metadata import version

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.outcomes import Tiers, Traffic
from fedthorn.server.records import Record, RoundRecord, findings_in, flagged_in

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def totals(scenario: Scenario, records: Sequence[RoundRecord], *, simulated: bool) -> Record:
    """The part of a summary that comes from all the rounds."""
    summary = findings_in([record.clients for record in records])
    if len(records) < scenario.rounds:
        summary["stopped_early"] = True
    if tiers := [record.tiers for record in records if record.tiers]:
        summary["tiers"] = _tier_totals(tiers)
    if spent := _spent(records):
        delta = {"delta": scenario.privacy.delta} if scenario.private else {}
        facts = {"epsilon": max(spent.values()), **delta, "sites": spent, "rehearsal": simulated}
        summary["privacy"] = facts
    if simulated or scenario.attack.name != "none":
        summary["attackers"] = scenario.all_attackers() if scenario.federates else []
    summary |= {"seconds": sum(record.seconds for record in records)} | traffic_of(records)
    return summary | {"versions": {package: version(package) for package in PACKAGES}}


def _spent(records: Sequence[RoundRecord]) -> dict[int, float]:
    """The epsilon that each private client last reported."""
    outcomes = (one for record in records for one in record.clients)
    return {one.id: one.epsilon for one in outcomes if one.epsilon is not None}


def _tier_totals(tiers: Sequence[Tiers]) -> Record:
    return {
        "server": traffic_of([one.server for one in tiers]),
        "devices": traffic_of([one.devices for one in tiers]),
        "flagged_assistants": flagged_in(one.assistants for one in tiers),
    }


def traffic_of(rounds: Sequence[RoundRecord | Traffic]) -> dict[str, int]:
    up, down = sum(one.bytes_up for one in rounds), sum(one.bytes_down for one in rounds)
    return {"bytes_up": up, "bytes_down": down}
