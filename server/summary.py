"""What a finished run comes to."""

from collections.abc import Sequence
from importlib.metadata import version

from fedthorn.core.config.scenario import Scenario
from fedthorn.server.records import Record, findings_in, flagged_in

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def totals(scenario: Scenario, records: Sequence[Record], *, simulated: bool) -> Record:
    """The part of a summary that comes from all the rounds."""
    summary = findings_in([record["clients"] for record in records])
    if len(records) < scenario.rounds:
        summary["stopped_early"] = True
    if scenario.two_tiers:
        summary["tiers"] = _tier_totals([record["tiers"] for record in records])
    if spent := _spent(records):
        delta = {"delta": scenario.privacy.delta} if scenario.private else {}
        facts = {"epsilon": max(spent.values()), **delta, "sites": spent, "rehearsal": simulated}
        summary["privacy"] = facts
    if simulated or scenario.attack.name != "none":
        summary["attackers"] = scenario.all_attackers() if scenario.federates else []
    for total in ("seconds", "bytes_up", "bytes_down"):
        summary[total] = sum(record[total] for record in records)
    return summary | {"versions": {package: version(package) for package in PACKAGES}}


def _spent(records: Sequence[Record]) -> dict[int, float]:
    """The epsilon that each private client last reported."""
    outcomes = (one for record in records for one in record["clients"])
    return {one["id"]: one["epsilon"] for one in outcomes if one.get("epsilon") is not None}


def _tier_totals(tiers: Sequence[Record]) -> Record:
    """The bytes on each hop, and the assistants that were flagged."""
    hops = {
        hop: {way: sum(one[hop][way] for one in tiers) for way in ("bytes_up", "bytes_down")}
        for hop in ("server", "devices")
    }
    return hops | {"flagged_assistants": flagged_in(one["assistants"] for one in tiers)}
