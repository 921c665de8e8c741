from fedthorn.client.state import ClientState


def test_a_round_that_is_asked_again_starts_from_the_same_state():
    state = ClientState()
    state.keep(1, {"a": 1})
    state.keep(4, {"a": 2})
    assert [state.at_start_of(number) for number in (5, 4, 1)] == [{"a": 2}, {"a": 1}, {}]
    state.keep(4, {"a": 3})
    assert [state.at_start_of(number) for number in (5, 4)] == [{"a": 3}, {"a": 1}]
