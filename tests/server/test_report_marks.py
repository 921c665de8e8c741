"""A report tells apart the ways in which an update can count for little or nothing."""

import numpy as np

from fedthorn.core.wire.outcomes import DOUBTED, Outcome
from fedthorn.core.wire.reasons import NO_REPLY, NOT_PICKED
from fedthorn.server.report import plots
from fedthorn.server.report.tier import Tier

OUTCOMES = {
    "refused": {"weight": 0.0, "reason": "too long", "code": "too-long"},
    "doubted": {"weight": 0.1, "standing": DOUBTED},
    "no weight": {"weight": 0.0, "reason": str(NOT_PICKED), "code": NOT_PICKED.code},
    "absent": {"weight": 0.0, "reason": str(NO_REPLY), "code": NO_REPLY.code},
}


def test_each_has_its_own_mark_in_the_map_and_its_own_column():
    names = dict(enumerate(OUTCOMES))
    first = [Outcome(id=n, **{"reason": None} | OUTCOMES[name]) for n, name in names.items()]
    second = [Outcome(id=n, weight=0.25, reason=None) for n in names]
    drawn, listed = Tier("client", [first, second], names, lambda _: ()).sections()

    weights, marks = (one.get_array().filled(np.nan) for one in drawn.chart.figure.axes[0].images)
    assert [[*plots.MARKS][int(place)] for place in marks[:, 0]] == [*OUTCOMES]
    assert np.isnan(marks[:, 1]).all() and (weights[:, 1] == 0.25).all()
    header, *rows = listed.table
    for name, *cells in rows:
        halves = [title for title, cell in zip(header[1:], cells, strict=True) if cell == "50%"]
        assert halves == [name.capitalize()]
