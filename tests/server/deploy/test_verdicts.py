"""Which refusals a site hears of, by `federation.verdicts`."""

import pytest

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.reasons import NO_REPLY
from fedthorn.server.deploy.verdicts import final_notices, round_notices

HEAD = "a" * 64
RECORD = {
    "round": 1,
    "clients": [
        {"id": 0, "reason": None},
        {"id": 1, "reason": "it holds NaN", "admitted": False},
        {"id": 2, "reason": "it does harm"},
        {"id": 3, "reason": NO_REPLY, "admitted": False},
    ],
}


@pytest.mark.parametrize(
    ("choice", "at_once", "at_end"),
    [("end", [1], [1, 2]), ("live", [1, 2], [1, 2]), ("never", [1], [1])],
)
def test_the_gate_always_tells_and_the_rule_as_chosen(choice, at_once, at_end):
    scenario = Scenario().with_section("federation", verdicts=choice)
    early, late = (
        round_notices(scenario, RECORD, HEAD),
        final_notices(scenario, [RECORD], range(5), HEAD),
    )
    assert [site for site, notice in early.items() if notice.own.refused] == at_once
    assert [site for site, notice in late.items() if notice.own.refused] == at_end
    assert (early[2] == early[0]) == (choice != "live")
    assert late[2].own.flagged == (choice != "never") and not early[2].own.flagged
