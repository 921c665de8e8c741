"""No kit and no message makes a party import code that its operator did not name."""

import shutil
import tomllib

import pytest
import tomli_w
from flwr.app import ConfigRecord, RecordDict
from pydantic import ValidationError

from fedthorn.client.deploy.kit_scenario import read_scenario
from fedthorn.core.config.catalog import Catalog
from fedthorn.core.config.keys import CODE_KEYS, DATA_KEYS
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.errors import InputError
from fedthorn.core.kits.kit import Kit
from fedthorn.core.wire.messages import Orders, address
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

SCENARIO = {
    "federation": {"clients": 2, "assistants": 1},
    "strategy": {"name": "fedta"},
    "attack": {"name": "adaptive", "fraction": 1.0, "assistants": 1},
}


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return Federation(tmp_path_factory.mktemp("kits"), SCENARIO, f"localhost:{free_port()}").kits


def kit_with(kits, role, tmp_path, key, value):
    folder = shutil.copytree(kits / f"{role}-0", tmp_path / "kit", dirs_exist_ok=True)
    table = values = tomllib.loads((folder / "scenario.toml").read_text())
    *sections, leaf = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
    table[leaf] = value
    if key in DATA_KEYS:
        table.pop("name", None)
    (folder / "scenario.toml").write_text(tomli_w.dumps(values))
    return folder


@pytest.mark.parametrize("role", ["client", "assistant"])
@pytest.mark.parametrize("key", sorted({*CODE_KEYS, *DATA_KEYS, "attack.also.more.name"}))
def test_a_kit_that_names_code_is_refused_before_it_is_run(kits, tmp_path, monkeypatch, role, key):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Catalog, "_installed", lambda _: {"plug-in": "planted:y"})
    file = f"{tmp_path}/planted.py:y"
    for name in (file, "planted:y", "hf:a/b", f"clip+{file}", "plug-in", "plug-in+median"):
        with pytest.raises(
            InputError, match=r"not built in|names data files|unknown (model|loss)|cannot go with"
        ):
            fedthorn(role, kit_with(kits, role, tmp_path, key, name), "--wait=0")
    assert not (tmp_path / "ran").exists()


def test_the_operators_own_name_replaces_the_kits(kits, tmp_path):
    kit = Kit.open(kit_with(kits, "client", tmp_path, "attack.name", "theirs:Attack"), "client")
    assert read_scenario(kit, {"attack.name": "none"}).attack.groups == []
    assert read_scenario(kit, {"attack.name": "mine:Attack"}).attack.name == "mine:Attack"


@pytest.mark.parametrize("key", TrainSettings.model_fields)
def test_no_setting_in_a_message_can_hold_a_name_of_code(key):
    config = ConfigRecord(dict(Orders(1, TrainSettings()).record()))
    config["train"] = f'{{"{key}": "planted:y"}}'
    with pytest.raises((ValidationError, InputError)):
        Orders.read(address(RecordDict({"config": config}), 0, "train", 1, 0))
