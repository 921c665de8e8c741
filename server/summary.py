"""What a finished run comes to."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.outcomes import UNPROVEN, Hiding, Traffic
from fedthorn.server import trials
from fedthorn.server.records import Record, RoundRecord, flagged_in

PACKAGES = ["fedthorn", "flwr", "ray", "torch", "torchvision", "numpy"]


def totals(scenario: Scenario, records: Sequence[RoundRecord], *, simulated: bool) -> Record:
    """The part of a summary that comes from all the rounds."""
    outcomes = [one for record in records for one in record.clients]
    # Of each client, the last that was said counts.
    refusals = {one.id: one.reason for one in outcomes if one.refused}
    standings = {one.id: one.standing for one in outcomes if one.standing}
    spent = {one.id: one.epsilon for one in outcomes if one.epsilon is not None}
    flagged = flagged_in(record.clients for record in records)
    summary: Record = {
        "flagged": flagged,
        "evidence": {client: refusals[client] for client in flagged if client in refusals},
        "unproven": sorted(client for client, said in standings.items() if said == UNPROVEN),
    }
    summary |= trials.findings(records)
    if len(records) < scenario.rounds:
        summary["stopped_early"] = True
    if tiers := [record.tiers for record in records if record.tiers]:
        summary["tiers"] = {
            "server": traffic_of([one.server for one in tiers]),
            "devices": traffic_of([one.devices for one in tiers]),
            "flagged_assistants": flagged_in(one.assistants for one in tiers),
        }
    if spent:
        delta = {"delta": scenario.privacy.delta} if scenario.private else {}
        facts = {"epsilon": max(spent.values()), **delta, "sites": spent, "rehearsal": simulated}
        summary["privacy"] = facts
    if scenario.hides_updates:
        summary["secure"] = _learnt(records)
    if simulated or scenario.attack.name != "none":
        summary["attackers"] = scenario.all_attackers() if scenario.federates else []
    summary |= {"seconds": sum(record.seconds for record in records)} | traffic_of(records)
    return summary | {"versions": {package: version(package) for package in PACKAGES}}


def flag_rates(summary: Record, records: Sequence[RoundRecord]) -> Record:
    """The shares of attackers and of honest clients that ended flagged, of those that replied."""
    replied = {one.id for record in records for one in record.clients if not one.absent}
    attackers, flagged = (set(summary.get(key, ())) for key in ("attackers", "flagged"))
    groups = {"true_flag_rate": replied & attackers, "false_flag_rate": replied - attackers}
    return {name: len(flagged & ids) / len(ids) if ids else None for name, ids in groups.items()}


def _learnt(records: Sequence[RoundRecord]) -> Record:
    numbers, rounds = Counter[int](), [record.secure for record in records if record.secure]
    for record in records:
        each = record.secure.numbers if record.secure else 0
        numbers.update({one.id: each for one in record.clients if one.admitted})
    sums = sum(one.summed for one in rounds)
    return {
        "numbers_learnt": dict(sorted(numbers.items())),
        "sums": sums,
        "helper": traffic_of(rounds),
    }


def traffic_of(rounds: Sequence[RoundRecord | Traffic | Hiding]) -> dict[str, int]:
    up, down = sum(one.bytes_up for one in rounds), sum(one.bytes_down for one in rounds)
    return {"bytes_up": up, "bytes_down": down}
