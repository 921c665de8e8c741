"""The arithmetic of shares, against the cipher's test vectors and Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn.core.secure import ring
from fedthorn.core.secure.limits import Limits


@pytest.mark.parametrize(
    ("key", "block", "start"),
    [
        (bytes(32), 0, "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"),
        (bytes(32), 1, "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"),
        (bytes(31) + b"\1", 1, "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"),
        (
            b"\0\xff" + bytes(30),
            2,
            "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca",
        ),
    ],
)
def test_a_mask_is_chacha20s_keystream_as_rfc_8439_gives_it_in_appendix_a(key, block, start):
    mask = ring.Mask(key)
    assert mask[8 * block : 8 * block + 4].tobytes().hex() == start
    assert mask[0:24][8 * block : 8 * block + 4].tobytes().hex() == start


def test_a_long_mask_never_repeats_from_one_range_of_columns_to_the_next():
    share = ring.masked(
        np.zeros(200_000, np.float32),
        np.zeros(3),
        ring.Mask(bytes(range(32))),
        np.empty(200_003, np.int64),
    )
    assert len(np.unique(share)) == len(share)
    assert np.array_equal(-share, ring.Mask(bytes(range(32)))[0:200_003])


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("extreme", [False, True])
def test_the_products_are_exact_modulo_2_to_the_64(extreme):
    generator, length = np.random.default_rng(0), 9001
    part = generator.integers(-(2**63), 2**63, length)
    direction = generator.integers(-128, 128, length).astype(np.int8)
    if extreme:
        part[:], direction[:] = 2**63 - 1, -128
    places = generator.integers(0, 6, length).astype(np.int16)
    (found,) = ring.Rows([direction], places, 3, bytes(32)).times([part]).tolist()
    assert found[0] == wrapped(sum(map(int.__mul__, part.tolist(), direction.tolist())))
    buckets = [
        sum(part[places == n].tolist()) - sum(part[places == n + 3].tolist()) for n in range(3)
    ]
    assert found[-3:] == [*map(wrapped, buckets)] and len(found) == 1 + ring.CHECKS + 3


def test_the_checks_are_minus_one_zero_and_one_in_the_ratio_1_2_1():
    rows = ring.Rows([], np.zeros(512, np.int16), 1, bytes(32))
    values, counts = np.unique(rows.times(np.eye(512, dtype=np.int64))[:, :-1], return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert counts / counts.sum() == pytest.approx([0.25, 0.5, 0.25], abs=0.01)


def test_an_update_that_is_too_long_keeps_its_direction():
    mask = ring.Mask(bytes(32))
    values = (
        ring.masked(np.array([3e30, -4e30], np.float32), np.zeros(0), mask, np.empty(2, np.int64))
        + mask[0:2]
    )
    assert values / ring.LONGEST == pytest.approx([0.6, -0.8])


def limits(share=0.5, clients=3):
    return Limits(largest_share=share, min_clients=clients, most_numbers=0)


@pytest.mark.parametrize(
    ("weights", "share", "cap"),
    [
        ([8, 1, 1], 0.5, 2),
        ([8, 8, 1, 1, 1], 0.25, 1.5),
        ([50, 50, 1], 0.5, 10),
        ([5, 5, 0, 0], 0.5, 0),
        ([1, 1, 1, 0], 0.25, 0),
        ([3, 2, 1], 1 / 3, 1),
    ],
)
def test_the_cap_by_hand(weights, share, cap):
    assert limits(share).cap(np.array(weights, float)) == pytest.approx(cap)


@given(
    st.lists(st.one_of(st.just(0.0), st.floats(1e-30, 1e6)), min_size=2, max_size=200),
    st.floats(0.01, 0.99),
    st.integers(2, 8),
)
def test_the_helper_accepts_whatever_the_server_has_capped(weights, share, clients):
    rules = limits(share, clients)
    capped = np.minimum(weights, rules.cap(np.array(weights)))
    assert capped.any() == (np.count_nonzero(weights) >= rules.fewest_clients)
    if capped.any():
        whole = np.rint(capped / capped.sum() * ring.TOTAL_WEIGHT).astype(int).tolist()
        assert rules.objection(whole) is None
