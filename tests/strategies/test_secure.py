"""Secure aggregation's real parties in one process, honest and cheating."""

import json
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from torch import nn

from fedthorn.client.sealing import Sealer
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.errors import Halt, InputError, RunError
from fedthorn.core.kits.keys import generate_key
from fedthorn.core.secure import messages, ring, seals
from fedthorn.core.secure.helper import Helper
from fedthorn.core.secure.limits import Limits
from fedthorn.core.secure.messages import SEAL, SECURE, SHARE, Admit, Measure, Open, Sum, as_array
from fedthorn.core.secure.record import FILE, SignedRecord
from fedthorn.core.training.learner import Learner
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import ARRAYS, COUNT, address, answer, to_record, views_of
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.strategies import Context, Verdict, make_rule
from fedthorn.strategies.aggregator import Limited
from fedthorn.strategies.gate import Gate
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.round import Round
from fedthorn.strategies.rules.base import LinearRule
from fedthorn.strategies.secure.intake import Needs, SecureIntake
from fedthorn.strategies.sketch import Sketch
from tests.strategies.rules.test_thorn_steps import line

LIMITS = Limits(largest_share=0.5, min_clients=3, most_numbers=60)
HELPERS_KEY, KEYS = generate_key(), defaultdict(generate_key)
UNIT = 1 / ring.SCALE


class Federation:
    """Each client's update is its row. `tamper` may change a masked reply."""

    def __init__(self, updates, counts=None, limits=LIMITS, tamper=None, **helpers):
        self.updates = torch.as_tensor(updates).double()
        self.counts, self.limits, self.tamper = counts, limits, tamper
        model = nn.Linear(self.updates.shape[1], 1, bias=False).double()
        self.learner = Learner(model, nn.functional.mse_loss)
        self.codec, self.weights = Codec(self.learner.layout), self.learner.read()
        members = {client: KEYS[client].public_key() for client in range(len(self.updates))}
        self.helper = Helper(HELPERS_KEY, members.get, limits, **helpers)
        self.run_id = self.helper.record.run
        self.seen_by_server, self.seen_by_helper = [], []

    def reply(self, message, key=None):
        client = message.metadata.dst_node_id
        sealer = Sealer.of(message, self.learner, HELPERS_KEY.public_key(), self.run_id)
        tensors = self.codec.encode(sealer.received.moved(self.updates[client % len(self.updates)]))
        plain = answer(
            message, to_record(tensors), {COUNT: self.counts[client] if self.counts else 1}
        )
        reply = sealer.sealed(message, plain, client, key or KEYS[client])
        if self.tamper:
            self.tamper(client, reply.content)
        return reply

    def run(self, rule, clients=None, number=1):
        def carry(asked):
            replies = [self.reply(one) for one in asked]
            self.seen_by_server += [
                RecordDict(dict(one.content)) for one in replies if one.has_content()
            ]
            return replies

        def to_helper(message):
            self.seen_by_helper.append(message.content)
            return self.helper.answer(message)

        clients = range(len(self.updates)) if clients is None else clients
        intake = partial(SecureIntake, limits=self.limits, needs=Needs(0, 100, True))
        secure, grid = (
            Round(Gate(self.codec), rule, intake=intake),
            CallGrid(clients, carry, to_helper),
        )
        result = secure.run(grid, clients, self.weights, RoundPlan(number, seed=0), timeout=1)
        return result, result.weights.vector - self.weights.vector


class Measuring(LinearRule):
    """The plain mean, after measuring along the first axis and along `ramp`."""

    def judge(self, updates, context):
        axis, ramp = torch.eye(1, len(context.model))[0], torch.linspace(-1, 1, len(context.model))
        seen = updates.measure([axis, ramp], Sketch(16, seed=1))
        scores = {"length": seen.lengths, "first": seen.products[:, 0], "ramp": seen.products[:, 1]}
        return Verdict.mix(updates, **scores, bucket=seen.sketches[:, 0])


def drawn(clients, length, seed=0):
    return torch.randn(clients, length, generator=torch.Generator().manual_seed(seed)).double()


@settings(max_examples=40)
@given(
    st.sampled_from([1, 7, 4096, 4097, 70_000]),
    st.lists(st.tuples(st.integers(1, 10**6), st.booleans()), min_size=2, max_size=9),
    st.sampled_from([1e-6, 1e-3, 1.0]),
)
def test_the_secure_sum_is_the_plain_one_within_the_fixed_point_error(length, sites, size):
    counts, stay = zip(*sites, strict=True)
    updates, present = size * drawn(len(sites), length), np.flatnonzero(stay).tolist()
    result, moved = Federation(updates, counts).run(make_rule("fedavg"), present)
    shares = torch.tensor([one.weight for one in result.outcomes], dtype=torch.float64)
    if len(present) < 3:
        assert not moved.any() and not result.secure.summed and result.note
        return
    plain = shares @ updates[present]
    of_weights = len(present) / ring.TOTAL_WEIGHT * updates.abs().max()
    assert (moved - plain).abs().max() <= 2 * UNIT + of_weights
    claims = torch.tensor(counts).double()[present]
    if claims.max() <= min(claims.sum() / 2, 10 * claims.topk(3).values[-1]):
        assert shares == pytest.approx(claims / claims.sum())
    assert shares.sum() == pytest.approx(1) and shares.max() <= 0.5 + 1e-9


def test_the_measurements_are_the_plain_ones():
    updates = drawn(4, 20_000)
    result, _ = Federation(updates).run(Measuring())
    seen = {
        name: [one.scores[name] for one in result.outcomes] for name in result.outcomes[0].scores
    }
    assert seen["first"] == pytest.approx(updates[:, 0].tolist(), abs=UNIT)
    assert seen["bucket"] == pytest.approx(Sketch(16, seed=1)(updates)[:, 0].tolist(), abs=1e-4)
    assert seen["ramp"] == pytest.approx(
        (updates @ torch.linspace(-1, 1, 20_000).double()).tolist(), abs=2
    )
    assert seen["length"] == pytest.approx(updates.norm(dim=1).tolist(), rel=0.6)
    assert result.secure.numbers == 2 + 40 + 16


def test_each_party_gets_only_the_listed_fields_and_no_mask_repeats():
    federation = Federation(torch.ones(3, 1000))
    for number in (1, 2):
        federation.run(Measuring(), number=number)
    fields = {(key, *record) for one in federation.seen_by_server for key, record in one.items()}
    assert fields == {("metrics", COUNT), (ARRAYS, SHARE), (SECURE, SEAL)}
    shares = np.stack([views_of(one[ARRAYS])[SHARE] for one in federation.seen_by_server])
    assert len(np.unique(shares)) == shares.size == 6000
    assert np.unpackbits(shares.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)
    asked = [
        ({*json.loads(one[SECURE]["json"])} - {"ask", "round"}, {*one.get(ARRAYS, ())}, len(one))
        for one in federation.seen_by_helper
    ]
    assert asked == 2 * [
        (set(), set(), 1),
        ({"content_sha256", "parameters", "buffers", "seals"}, set(), 1),
        ({"buckets", "check_seed"}, {"0", "1", "places"}, 2),
        ({"weights", "with_buffers"}, set(), 1),
    ]
    assert (
        len(
            {json.loads(one[SECURE]["json"]).get("check_seed") for one in federation.seen_by_helper}
        )
        == 3
    )


def adding(values):
    """Client 0 adds these integers to its share, by column."""

    def tamper(client, content):
        share = views_of(content[ARRAYS])[SHARE].copy()
        share[list(values)] += np.array([*values.values()], np.int64) * (client == 0)
        content[ARRAYS] = ArrayRecord({SHARE: as_array(share)})

    return tamper


def same_bucket():
    places = Sketch(16, seed=1).places(1000)
    return (places == places[499]).nonzero().ravel().tolist()[-2:]


def test_values_that_wrap_around_where_the_sketch_is_blind_are_refused():
    updates = drawn(4, 1000)
    result, moved = Federation(updates, tamper=adding(dict.fromkeys(same_bucket(), -(2**63)))).run(
        Measuring()
    )
    assert [one.code for one in result.outcomes] == ["out-of-range", None, None, None]
    assert result.outcomes[0].weight == 0 and (moved - updates[1:].mean(0)).abs().max() < 1e-6


def test_a_long_part_that_the_sketch_misses_still_counts_in_the_length():
    hidden = dict(zip(same_bucket(), [2**34, -(2**34)], strict=True))
    result, _ = Federation(drawn(4, 1000), tamper=adding(hidden)).run(Measuring())
    assert result.outcomes[0].scores["length"] == pytest.approx(2**0.5 * 2**34 * UNIT, rel=0.5)


def with_seal(change):
    def tamper(content):
        content[SECURE] = ConfigRecord({SEAL: change(content[SECURE][SEAL])})

    return tamper


def with_share(values):
    return lambda content: content.update({ARRAYS: ArrayRecord({SHARE: as_array(values)})})


@pytest.mark.parametrize(
    ("cheat", "code"),
    [
        (with_seal(lambda seal: bytes([seal[0] ^ 1]) + seal[1:]), "broken-seal"),
        (with_seal(lambda seal: seal[:-1]), "broken-seal"),
        (with_seal(lambda seal: b""), "broken-seal"),
        (with_seal(lambda seal: 10 * seal), "no-seal"),
        (with_seal(lambda seal: "text"), "no-seal"),
        (lambda content: content.pop(SECURE), "no-seal"),
        (with_share(np.zeros(9, np.int64)), "wrong-shape"),
        (with_share(np.zeros(10, np.float64)), "wrong-dtype"),
        (lambda content: content.pop(ARRAYS), "missing-tensor"),
    ],
)
def test_a_bad_seal_or_share_costs_its_sender_the_round_and_nobody_else(cheat, code):
    updates = drawn(4, 10)
    federation = Federation(updates, tamper=lambda client, content: client == 1 and cheat(content))
    result, moved = federation.run(make_rule("fedavg"))
    assert [one.code for one in result.outcomes] == [None, code, None, None]
    assert (moved - updates[[0, 2, 3]].mean(0)).abs().max() < 1e-6


@pytest.mark.parametrize("secret", [b"short", bytes(33)])
def test_a_well_signed_seal_with_no_seed_inside_does_not_open(secret):
    terms = seals.Terms("run", "t", 1, "h", 10, 0)
    seal = seals.sealed(secret, terms, 0, KEYS[0], HELPERS_KEY.public_key())
    with pytest.raises(seals.BrokenSeal):
        seals.opened(seal, terms, 0, KEYS[0].public_key(), HELPERS_KEY)


def test_a_client_whose_update_is_not_finite_says_so_and_sends_no_share():
    result, moved = Federation([[float("nan")], [1.0], [2.0], [3.0]]).run(make_rule("fedavg"))
    assert "NaN" in result.outcomes[0].reason and moved.item() == pytest.approx(2, abs=1e-6)


class Cheat:
    """A server that speaks to the clients and to the helper as it likes."""

    def __init__(self, federation):
        self.federation, self.length = federation, federation.updates.shape[1]

    def ask(self, request, arrays=None):
        arrays = {name: as_array(one) for name, one in (arrays or {}).items()}
        message = address(messages.packed(request, arrays), 9, MessageType.TRAIN, 1, 0)
        reply = self.federation.helper.answer(message)
        return reply.error.reason if reply.has_error() else reply.content

    def orders(self, number=1, lr=0.1, weights=None, bits=32):
        codec = Codec(self.federation.learner.layout, bits)
        plan = RoundPlan(number, 0, TrainSettings(lr=lr))
        content = Round(Gate(codec), make_rule("fedavg")).content(
            weights or self.federation.weights, plan
        )
        content[SECURE] = ConfigRecord({messages.TICKET: self.ticket})
        return content

    def open(self, number=1):
        self.round, self.shares, self.seals = number, {}, {}
        self.ticket = messages.body_in(
            self.ask(Open(round=number)), TypeAdapter(messages.Opened)
        ).ticket
        return self

    def collect(self, clients, content=None, key=None):
        for client in clients:
            message = address(content or self.orders(self.round), client, MessageType.TRAIN, 1, 0)
            reply = self.federation.reply(message, key).content
            self.shares[client], self.seals[client] = (
                views_of(reply[ARRAYS])[SHARE],
                reply[SECURE][SEAL],
            )
        return self

    def admit(self, **claims):
        about = {"content_sha256": seals.content_sha256(self.orders(self.round)), "buffers": 0}
        about |= {"parameters": self.length, "seals": self.seals, "round": self.round}
        said = self.ask(Admit(**about | claims))
        return said if isinstance(said, str) else json.loads(said[SECURE]["json"])

    def measure(self, directions, buckets=1, places=None):
        arrays = {str(number): one for number, one in enumerate(directions)}
        arrays["places"] = np.zeros(self.length, np.int16) if places is None else places
        return self.ask(Measure(round=self.round, buckets=buckets, check_seed=bytes(32)), arrays)

    def sum(self, *weights):
        said = self.ask(Sum(round=self.round, weights=dict(enumerate(weights))))
        if isinstance(said, str):
            return said
        return views_of(said[ARRAYS])["result"] + sum(
            w * self.shares[n] for n, w in enumerate(weights)
        )


def admitted(clients=4, length=100, **options):
    cheat = (
        Cheat(Federation(0.001 * drawn(clients, length), **options)).open().collect(range(clients))
    )
    assert cheat.admit() == {"strangers": [], "broken": []}
    return cheat


def test_the_server_gets_one_matrix_of_eight_bits_within_the_budget():
    cheat, rows = admitted(), np.eye(100, dtype=np.int8)
    assert "more than its limit of 60" in cheat.measure(rows[:20])
    assert "more than its limit of 60" in cheat.measure([], buckets=21)
    assert "eight-bit" in cheat.measure([np.ones(100, np.int64)])
    assert "eight-bit" in cheat.measure([rows])
    assert "one bucket" in cheat.measure([], places=np.full(100, 2, np.int16))
    assert views_of(cheat.measure(rows[:19])[ARRAYS])["result"].shape == (4, 60)
    assert "already been measured" in cheat.measure(rows[19:20])
    assert "already been measured" in cheat.ask(Open(round=1))


def test_the_server_cannot_pass_the_model_off_as_another_size():
    cheat = Cheat(Federation(drawn(3, 100))).open().collect(range(3))
    assert cheat.admit(parameters=10, buffers=90)["broken"] == [0, 1, 2]


def test_the_server_gets_no_second_sum():
    cheat = admitted()
    assert not isinstance(cheat.sum(1, 1, 1, 1), str)
    assert "not open" in cheat.sum(1, 1, 1, 0) and "not open" in cheat.admit()
    assert "already been measured or summed" in cheat.ask(Open(round=1))
    old = cheat.seals
    assert cheat.open(2).admit(seals=old)["broken"] == [0, 1, 2, 3]


def test_the_server_cannot_have_a_round_trained_again_under_a_later_ticket():
    cheat = Cheat(Federation(drawn(3, 10))).open(2)
    again = cheat.orders(number=1)
    assert cheat.collect(range(3), again).admit(content_sha256=seals.content_sha256(again))[
        "broken"
    ] == [0, 1, 2]


@pytest.mark.parametrize(
    ("weights", "why"),
    [
        ((1, 0, 0, 0), "over 0.5"),
        ((1000, 400, 400, 100), "over 0.5"),
        ((1000, 1000, 1, 1), "fewer than 3"),
        ((5, 5, 5, -5), "negative"),
        ((0, 0, 0, 0), "out of range"),
        ((2**62, 2**62, 2**62, 1), "out of range"),
        ((1, 1, 1, 1, 1), "not admitted"),
    ],
)
def test_the_server_cannot_single_a_client_out_by_its_weights(weights, why):
    assert why in admitted().sum(*weights)


def test_the_dither_hides_an_update_in_the_low_bits():
    cheat, heavy = admitted(3, 5000), 2**20
    values = np.rint(cheat.federation.updates.numpy() * ring.SCALE).astype(np.int64)

    def low_bits(total):
        return (total + heavy // 2) % heavy - heavy // 2

    assert np.array_equal(low_bits(np.array([heavy, heavy, heavy + 1]) @ values), values[2])
    assert abs(np.corrcoef(low_bits(cheat.sum(heavy, heavy, heavy + 1)), values[2])[0, 1]) < 0.06


@pytest.mark.parametrize("other", ["rate", "model"])
def test_clients_that_were_sent_something_else_are_not_summed_with_the_victim(other):
    cheat = Cheat(Federation(drawn(4, 10))).open().collect([0])
    weights = cheat.federation.weights.moved(1e-9 * (other == "model"))
    cheat.collect([1, 2, 3], cheat.orders(lr=1e-30 if other == "rate" else 0.1, weights=weights))
    assert cheat.admit()["broken"] == [1, 2, 3] and "not admitted" in cheat.sum(1, 1, 1, 1)
    assert "already been admitted" in cheat.admit()


def test_the_server_cannot_invent_clients_or_speak_for_real_ones():
    cheat = (
        Cheat(Federation(drawn(4, 10))).open().collect([0, 7, 8]).collect([1], key=generate_key())
    )
    cheat.seals[2] = cheat.seals[0]
    assert cheat.admit() == {"strangers": [7, 8], "broken": [1, 2]}


def test_a_client_sends_nothing_in_the_clear_or_packed():
    cheat = Cheat(Federation(drawn(3, 10))).open()
    plain = cheat.orders()
    del plain[SECURE]
    for content, why in [(plain, "in the clear"), (cheat.orders(bits=4), "packed")]:
        with pytest.raises(InputError, match=why):
            cheat.collect([0], content)


def test_the_helpers_stricter_limits_hold_and_the_server_keeps_to_them():
    federation = Federation(drawn(4, 10), counts=[5, 3, 1, 1])
    federation.helper.limits = LIMITS.model_copy(update={"largest_share": 1 / 3})
    result, _ = federation.run(make_rule("fedavg"))
    assert [one.weight for one in result.outcomes] == pytest.approx([1 / 3, 1 / 3, 1 / 6, 1 / 6])


def test_a_cap_never_lifts_a_client_that_the_rule_has_cut_down():
    class Cutting(LinearRule):
        def judge(self, updates, context):
            return Verdict(updates.weighted_sum(torch.tensor([0.5, 0.5, 1e-4])))

    _, moved = Federation([[1.0], [1.0], [-500.0]]).run(Cutting())
    assert moved.item() == pytest.approx(2e-3 - 0.05, abs=1e-6)


def test_a_request_that_is_no_request_is_declined():
    message = address(
        RecordDict({SECURE: ConfigRecord({"json": "[]"})}), 9, MessageType.TRAIN, 1, 0
    )
    assert "malformed" in Federation(drawn(3, 1)).helper.answer(message).error.reason


def test_an_answer_of_the_wrong_form_loses_only_the_round():
    federation = Federation(drawn(3, 10))
    honest = federation.helper.answer

    def garbling(message):
        reply = honest(message)
        return Message(RecordDict(), reply_to=message) if ARRAYS in reply.content else reply

    federation.helper.answer = garbling
    result, moved = federation.run(make_rule("fedavg"))
    assert result.note.code == "helper-malformed" and not moved.any()


@contextmanager
def started(folder, run="a"):
    with SignedRecord.held(folder, HELPERS_KEY, {}) as record:
        record.enter_run(run)
        yield Federation(drawn(3, 10), record=record)


def test_a_restarted_helper_skips_the_round_that_it_has_summed(tmp_path):
    with started(tmp_path) as federation:
        assert federation.run(make_rule("fedavg"))[1].any()
    with (tmp_path / FILE).open("ab") as file:
        file.write(b'{"event": "open", "ti')
    with started(tmp_path) as federation:
        result, moved = federation.run(make_rule("fedavg"))
        assert (
            result.note.code == "round-spent" and not moved.any() and not federation.seen_by_server
        )
        assert federation.run(make_rule("fedavg"), number=2)[1].any()


def test_a_helper_stops_if_its_record_is_lost_cut_or_changed(tmp_path):
    with started(tmp_path) as federation:
        federation.run(make_rule("fedavg"))
        whole = (tmp_path / FILE).read_bytes()
        (tmp_path / FILE).unlink()
        with pytest.raises(Halt, match="lost or incomplete"):
            federation.run(make_rule("fedavg"), number=2)
    with started(tmp_path) as federation, pytest.raises(Halt, match="ends at round 0"):
        federation.run(make_rule("fedavg"), number=2)
    (tmp_path / FILE).write_bytes(whole.replace(b'"sum"', b'"sun"'))
    with pytest.raises(InputError, match="not what the helper signed"), started(tmp_path):
        pass


def test_the_server_cannot_get_the_same_updates_again_by_starting_another_run(tmp_path):
    with started(tmp_path) as federation:
        federation.run(make_rule("fedavg"))
        with pytest.raises(InputError, match="another run"):
            federation.helper.record.enter_run("b")
        with pytest.raises(InputError, match="another helper"), started(tmp_path):
            pass
        federation.helper.record.note("close", {})
    with started(tmp_path, "b") as federation:
        assert federation.run(make_rule("fedavg"))[1].any()


@pytest.mark.parametrize("needs", [Needs(61, 3, True), Needs(0, 2, True)])
def test_a_helper_too_strict_for_any_round_stops_the_run_before_anyone_trains(needs):
    federation = Federation(drawn(3, 10))
    grid = CallGrid(range(3), None, federation.helper.answer)
    intake = partial(SecureIntake, limits=LIMITS, needs=needs)
    with pytest.raises(RunError, match=r"sums of 3 clients .* 60 numbers"):
        Round(Gate(federation.codec), Measuring(), intake=intake).run(
            grid, range(3), federation.weights, RoundPlan(1, 0), 1
        )


def test_no_round_opens_before_the_server_has_named_its_run(tmp_path):
    with SignedRecord.held(tmp_path, HELPERS_KEY, {}) as record:
        federation = Federation(drawn(3, 10), record=record)
        with pytest.raises(RunError, match=r"round 1 cannot begin: .* not named its run"):
            federation.run(make_rule("fedavg"))


def test_the_sites_and_the_helper_must_be_in_the_same_run(tmp_path):
    with started(tmp_path) as federation:
        federation.run_id = "another"
        assert {one.code for one in federation.run(make_rule("fedavg"))[0].outcomes} == {
            "broken-seal"
        }


@pytest.mark.parametrize("rule", ["fltrust", "thorn"])
@pytest.mark.parametrize("sizes", [[1e-3, 1, 1, 1, 1], [1, 15, 15, 15, 15], [1, 1, 15]])
def test_no_cap_lets_short_or_long_updates_lengthen_the_step(rule, sizes):
    rows, counts = (
        torch.tensor([[0.4 * size, 0] for size in sizes]),
        [10**4] + [50] * (len(sizes) - 1),
    )

    def step(updates):
        context = Context(range(len(sizes)), counts, reference_set=line())
        asked = []
        vars(updates)["weighted_sum"] = lambda weights: asked.append(weights) or 0 * rows[0]
        make_rule(rule).judge(updates, context)
        return float(asked[0] @ rows[:, 0].double())

    assert 0 < step(Limited(rows, LIMITS)) <= {"fltrust": 0.25, "thorn": 2 * 0.75}[rule] + 1e-6
