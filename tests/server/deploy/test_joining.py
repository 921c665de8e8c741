"""Sites that are late for the start, or are added in mid-run."""

import pytest

from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.scratch import MemoryBudget
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.strategies.fedta.coordinator import FedTACoordinator
from fedthorn.strategies.fedta.protocol import Assignment
from tests.support.cases import hospitals
from tests.support.commands import rounds_of, sets
from tests.support.parties import ENDLESS, Federation, fedthorn
from tests.support.toys import free_port


@pytest.mark.system
def test_the_run_starts_with_its_quorum_and_then_takes_every_site_that_comes(tmp_path):
    pairs = [*hospitals(tmp_path), f"rounds={ENDLESS}", f"federation.join_timeout={ENDLESS}"]
    with Federation(tmp_path, {}, f"127.0.0.1:{free_port()}", *sets(*pairs)) as federation:
        server = federation.server("--set=federation.join_grace=0")
        (
            federation.client(0, "--data=sites/north.csv"),
            federation.client(1, "--data=sites/south.csv"),
        )
        server.wait_for("starting without west")
        fedthorn("kits", "add", federation.kits, "east")
        for late in (2, 3):
            federation.client(late, "--data=sites/west.csv")
        server.wait_for("(4 of 4 connected)")
        federation.go_on(server, 4)
    sampled = [[one["id"] for one in line["clients"]] for line in rounds_of(federation.run.path)]
    assert sampled[0] == [0, 1] and sampled[-2:] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(("per_round", "covers_added"), [(4, True), (3, False)])
def test_an_assistant_takes_added_devices_too_only_if_all_are_sampled(per_round, covers_added):
    pairs = ["strategy.name=fedta", "federation.clients=4", "federation.assistants=2"]
    models = [f"model.{key}=linear" for key in ("name", "assistant", "teacher")]
    scenario = load_scenario(None, [*pairs, *models, f"federation.per_round={per_round}"])
    server = FedTACoordinator(scenario, load_splits(scenario), MemoryBudget(), int)
    sent = server._assignments(1, CallGrid(range(2), None)).values()
    assert [Assignment.read(one)[0].devices > 2 for one in sent] == [covers_added] * 2
