"""Which refusals a site hears of, by `federation.verdicts`."""

import pytest

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.deploy.verdicts import notices
from fedthorn.server.records import RoundRecord

HEAD = "a" * 64
CLIENTS = [
    Outcome(0, 1, None),
    Outcome(1, 0, "it holds NaN", "not-finite", admitted=False),
    Outcome(2, 0, "it does harm", "harm"),
    Outcome(3, 0, "no reply", "no-reply", admitted=False),
]
RECORD = RoundRecord(round=1, seconds=1, bytes_up=0, bytes_down=0, clients=CLIENTS)


@pytest.mark.parametrize(
    ("choice", "at_once", "at_end"),
    [("end", [1], [1, 2]), ("live", [1, 2], [1, 2]), ("never", [1], [1])],
)
def test_the_gate_always_tells_and_the_rule_as_chosen(choice, at_once, at_end):
    scenario = Scenario().with_section("federation", verdicts=choice)
    early, late = (
        notices(scenario, [RECORD], HEAD),
        notices(scenario, [RECORD], HEAD, range(5)),
    )
    assert [site for site, notice in early.items() if notice.own.refused] == at_once
    assert [site for site, notice in late.items() if notice.own.refused] == at_end
    assert (early[2] == early[0]) == (choice != "live")
    assert late[2].own.flagged == (choice != "never") and not early[2].own.flagged
