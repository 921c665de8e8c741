import pytest

from fedthorn.core.config.catalog import STRATEGIES
from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.simulation.presets import PRESETS
from tests.support.commands import fedthorn, sets


def scenario(*pairs, **options):
    return load_scenario(None, pairs, **options)


@pytest.mark.system
def test_all_problems_are_listed_at_once_with_the_nearest_names():
    pairs = [
        "round=5",
        "train.lr=-1",
        "data.partiton=iid",
        "strategy.momentun=1",
        "attack.name=gausian",
    ]
    said = fedthorn("simulate", *sets(*pairs), status=2).stderr
    for expected in [
        "'rounds'",
        "train.lr: should be greater",
        "'partition'",
        "'momentum'",
        "'gaussian'",
    ]:
        assert expected in said


@pytest.mark.parametrize(
    ("pairs", "complaint"),
    [
        (["rounds=true"], "rounds: should be a valid integer"),
        (["train.lr=nan"], "train.lr: should be a finite number"),
        (["federation.clients=0"], "^federation.clients: should be greater[^\n]*$"),
        (["federation.clients=5", "federation.per_round=6"], "per_round: is 6, but clients"),
        (["federation.clients=10000000000"], "less than or equal to 1000000"),
        (["attack.fraction=30"], "less than or equal to 1"),
        (["attack.name=alie", "attack.also.ipm.fraction=0.8"], "add up to 1.1"),
        (
            ["attack.name=alie", "attack.also.ipm.epsylon=2"],
            "attack.also.ipm.epsylon: unknown key for ipm",
        ),
        (["attack.also=ipm"], "takes a table for each attack"),
        (["server.momentum=0.9"], "does nothing under sgd"),
        (["attack.also.ipm.fraction=0.1"], "must name the first attack"),
        (["strategy=krum"], "did you mean strategy.name = 'krum'"),
        (["seed=1", "seed.x=2"], "seed is a value"),
        (["seed.x=2", "seed=1"], "seed is a value"),
        (["rounds"], "KEY=VALUE"),
        (["strategy.name=krum"], "strategy.f: must be given"),
        (["strategy.name=trimmed-mean", "strategy.f=5"], "f = 5 this rule needs 11 updates"),
        (["strategy.name=json:loads"], "not a subclass of Rule"),
        (["strategy.name=fedthorn.strategies:Rule"], "must define __call__"),
        (["strategy.name=fedta", "federation.per_round=50"], "only 25 devices"),
        (["strategy.name=nowhere:Rule"], "No module named 'nowhere'"),
    ],
)
def test_a_bad_value_is_explained(pairs, complaint):
    with pytest.raises(InputError, match=complaint):
        scenario(*pairs)


def test_f_follows_the_attackers_only_in_a_simulation():
    pairs = ["strategy.name=krum", "attack.name=gaussian", "attack.fraction=0.25"]
    assert scenario(*pairs).strategy.build().f == 3
    with pytest.raises(InputError, match="f: must be given"):
        scenario(*pairs, simulated=False)


@pytest.mark.parametrize("pair", ["strategy.name=oracle", "strategy.informed=true"])
def test_only_a_simulation_may_know_the_attackers(pair):
    with pytest.raises(InputError, match="only a simulation"):
        scenario(pair, simulated=False)


def test_attackers_are_fixed_or_drawn_anew_at_any_share():
    def attackers(server_round, *pairs):
        return scenario("attack.name=gaussian", *pairs).attackers(server_round)

    assert attackers(1) == attackers(2)
    assert attackers(1, "attack.schedule=per-round") != attackers(2, "attack.schedule=per-round")
    assert [len(attackers(1, f"attack.fraction={f}")) for f in (0, 0.29, 1)] == [0, 29, 100]


def test_a_file_as_windows_saves_it_reads_the_same_and_its_paths_are_its_own(tmp_path):
    file = tmp_path / "scenario.toml"
    file.write_bytes(b'\xef\xbb\xbfrounds = 3\r\n[data]\r\ndir = "here"\r\n')
    assert load_scenario(file) == scenario("rounds=3", f"data.dir={tmp_path / 'here'}")


def test_naming_another_rule_drops_the_files_parameters_for_the_old_one(tmp_path):
    file = tmp_path / "scenario.toml"
    file.write_text('[strategy]\nname = "zeno"\nf = 2\nrho = 0.1\n')
    assert load_scenario(file, ["strategy.name=krum"]).strategy.parameters == {"f": 2}


def test_another_server_optimiser_keeps_what_was_chosen_and_an_empty_table_is_an_attack(tmp_path):
    file = tmp_path / "scenario.toml"
    server = '[server]\noptimizer = "momentum"\nlr = 1.0\ntau = 0.1\n'
    file.write_text(f'{server}[attack]\nname = "ipm"\n[attack.also.alie]\n')
    loaded = load_scenario(file, ["server.optimizer=adam"])
    assert (loaded.server.lr, loaded.server.tau) == (0.01, 0.1)
    assert [group.name for group in loaded.attack.groups] == ["ipm", "alie"]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_survives_being_written_and_read(tmp_path, preset):
    loaded = load_scenario(PRESETS[preset], [f"data.dir={tmp_path}"])
    (tmp_path / "copy.toml").write_text(dump_scenario(loaded))
    assert load_scenario(tmp_path / "copy.toml").model_dump() == loaded.model_dump()


@pytest.mark.system
def test_list_shows_names_with_their_parameters():
    shown = fedthorn("list").stdout
    for expected in [*STRATEGIES.built_in, "tau = 0.8", "sigma = 1.0", "lenet", "cifar100", "demo"]:
        assert expected in shown
    assert "train.lr = 0.05" in fedthorn("list", "keys").stdout


@pytest.mark.parametrize(
    ("pairs", "optimizer", "lr"),
    [
        ([], "adamw", 5e-5),
        (["model.lora=4"], "adamw", 2e-3),
        (["train.lr=0.01"], "adamw", 0.01),
        (["train.lr=0.01", "train.momentum=0.9"], "sgd", 0.01),
    ],
)
def test_a_pretrained_model_trains_with_adamw_unless_sgd_is_asked_for(pairs, optimizer, lr):
    train = load_scenario(None, ["model.name=timm:resnet18", *pairs]).train
    assert (train.optimizer, train.lr) == (optimizer, lr)
