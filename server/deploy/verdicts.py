"""Which refusals each site hears of, and when."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.notices import Notice, Refused, Verdicts
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.records import RoundRecord, flagged_in


def members_in(record: RoundRecord) -> Sequence[Outcome]:
    """The outcomes of those that the server itself heard from."""
    return record.assistants if record.tiers else record.clients


def notices(
    scenario: Scenario,
    records: Sequence[RoundRecord],
    head: str,
    at_end: Iterable[int] | None = None,
) -> dict[int, Notice]:
    """For every member of a round, so that getting one gives no verdict away.

    `at_end` holds the members of a run that has finished, who then hear of all its rounds.
    """
    members = [one.id for one in members_in(records[-1])] if at_end is None else at_end
    of_flags = at_end is not None and scenario.federation.verdicts != "never"
    of_rule = of_flags or scenario.federation.verdicts == "live"

    def verdicts(outcomes_in: Callable[[RoundRecord], Sequence[Outcome]]) -> dict[int, Verdicts]:
        refused: dict[int, list[Refused]] = defaultdict(list)
        for record in records:
            for one in outcomes_in(record):
                told = refused[one.id]
                if one.reason and one.code and one.refused and (of_rule or not one.admitted):
                    told.append(Refused(round=record.round, reason=one.reason, code=one.code))
        flagged = flagged_in(map(outcomes_in, records)) if of_flags else []
        return {n: Verdicts(refused=told, flagged=n in flagged) for n, told in refused.items()}

    own = verdicts(members_in)
    devices = verdicts(lambda record: record.clients if record.tiers else ())
    return {
        member: Notice(
            round=records[-1].round,
            head=head,
            own=own.get(member, Verdicts()),
            devices={n: one for n, one in devices.items() if scenario.assistant_of(n) == member},
        )
        for member in members
    }
