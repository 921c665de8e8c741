"""Which refusals each site hears of, and when."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.notices import Notice, Refused, Verdicts
from fedthorn.core.wire.reasons import is_refusal
from fedthorn.server.records import Record, flagged_in


def members_in(record: Record) -> list[Record]:
    """The outcomes of those that the server itself heard from."""
    outcomes: list[Record] = (
        record["tiers"]["assistants"] if "tiers" in record else record["clients"]
    )
    return outcomes


def round_notices(scenario: Scenario, record: Record, head: str) -> dict[int, Notice]:
    """Every member of the round gets one, so that getting one gives no verdict away."""
    members = [one["id"] for one in members_in(record)]
    return _notices(
        scenario, [record], members, head, scenario.federation.verdicts == "live", False
    )


def final_notices(
    scenario: Scenario, records: Sequence[Record], members: Iterable[int], head: str
) -> dict[int, Notice]:
    tells = scenario.federation.verdicts != "never"
    return _notices(scenario, records, members, head, tells, tells)


def _notices(
    scenario: Scenario,
    records: Sequence[Record],
    members: Iterable[int],
    head: str,
    of_rule: bool,
    of_flags: bool,
) -> dict[int, Notice]:
    def verdicts(outcomes_in: Callable[[Record], list[Record]]) -> dict[int, Verdicts]:
        refused: dict[int, list[Refused]] = defaultdict(list)
        for record in records:
            for one in outcomes_in(record):
                told = is_refusal(one["reason"]) and (of_rule or not one.get("admitted", True))
                refused[one["id"]] += (
                    [Refused(round=record["round"], reason=one["reason"])] if told else []
                )
        flagged = flagged_in(map(outcomes_in, records)) if of_flags else []
        return {n: Verdicts(refused=told, flagged=n in flagged) for n, told in refused.items()}

    own = verdicts(members_in)
    devices = verdicts(lambda record: record["clients"]) if scenario.two_tiers else {}
    return {
        member: Notice(
            round=records[-1]["round"],
            head=head,
            own=own.get(member, Verdicts()),
            devices={n: one for n, one in devices.items() if scenario.assistant_of(n) == member},
        )
        for member in members
    }
