import torch

from fedthorn.client.state import ClientState


def kept(*values_by_round):
    state = ClientState()
    for number, value in values_by_round:
        state.keep(number, {"a": torch.tensor(value)})
    return lambda number: state.at_start_of(number).get("a")


def test_a_round_that_is_asked_again_starts_from_the_same_state():
    assert list(map(kept((1, 1.0), (4, 2.0)), (5, 4, 1))) == [2, 1, None]
    assert list(map(kept((1, 1.0), (4, 2.0), (4, 3.0)), (5, 4))) == [3, 1]


def test_state_that_has_overflowed_starts_anew():
    assert kept((1, 1.0), (2, torch.inf))(3) is None
