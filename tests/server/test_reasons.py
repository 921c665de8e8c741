"""Reasons go by their codes: in new records, in old ones, and from users' rules."""

import json

from fedthorn.core.wire.outcomes import Outcome
from fedthorn.core.wire.reasons import Reason, commonest
from fedthorn.server.records import ROUND_LINE
from fedthorn.strategies.fedta.protocol import DeviceOutcome


def read(*clients):
    line = {"round": 1, "seconds": 1, "bytes_up": 0, "bytes_down": 0, "clients": clients}
    return ROUND_LINE.validate_json(json.dumps(line)).clients


def test_a_record_without_codes_means_what_it_meant():
    meanings = {
        None: (False, False),
        "no reply": (True, False),
        "failed: it has no examples": (True, False),
        "its privacy budget is spent": (True, False),
        "it was not picked, by a rule that keeps only a few updates": (False, False),
        "another update is closer to its neighbours": (False, False),
        "1.weight holds NaN or infinity": (False, True),
    }
    clients = read(*({"id": 0, "weight": 0, "reason": reason} for reason in meanings))
    assert {one.reason: (one.absent, one.refused) for one in clients} == meanings


def test_beside_a_code_the_sentence_decides_nothing():
    (client,) = read({"id": 0, "weight": 0, "reason": "no reply", "code": "failed"})
    assert client.refused and not client.absent


def test_a_users_texts_are_grouped_without_their_figures_and_shown_as_given():
    texts = ["{odd} by 1.5", "too long", "{odd} by -2e+07"]
    found = commonest(map(Reason.of, texts), 5)
    assert [(str(reason), count) for reason, count in found] == [(texts[2], 2), (texts[1], 1)]


def test_an_assistants_code_is_made_printable_and_needs_a_reason():
    said = {"id": 0, "weight": 0.0, "scores": {}, "code": "\x1b[2J" + "x" * 999}
    refused, accepted = (
        Outcome(**dict(DeviceOutcome.parse(said | {"reason": reason}))) for reason in ("bad", None)
    )
    assert refused.code.isprintable() and len(refused.code) <= 200
    assert accepted.code is None and not accepted.refused
