"""Deployments of the further tasks, and of FedTA on text, give their simulations' models."""

import socket

import numpy as np
import pytest
from lifelines.datasets import load_gbsg2

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.public import packed, unpacked
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import TextSource
from fedthorn.core.errors import InputError
from tests.support.language import questions, tiny_gpt2
from tests.support.models import phrases, tiny_bert
from tests.support.parties import Federation

SITES = ["north", "south"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def scenario_of(folder, table, data, *keys):
    """The table is dealt to two sites, and to each of the server's sets in `keys`."""
    table, names = table.drop_duplicates(), [*SITES, *keys]
    for number, name in enumerate(names):
        table[number :: len(names)].to_csv(folder / f"{name}.csv", index=False)
    files = {"sites": [f"{name}.csv" for name in SITES]} | {key: f"{key}.csv" for key in keys}
    return {"seed": 0, "rounds": 2, "data": data | files, "train": {"steps": 3}}


def finish(federation, parties, *options):
    clients = [federation.client(n, f"--data={name}.csv", *options) for n, name in enumerate(SITES)]
    for party in (federation.server(), *parties, *clients):
        party.ends_with(0)
    summary = federation.run.summary()
    assert summary["model_sha256"] == federation.simulated()["model_sha256"]
    return summary


@pytest.mark.system
@pytest.mark.parametrize(
    ("data", "loss", "metric"),
    [
        ({"label": "time", "event": "cens"}, "auto", "concordance"),
        ({"label": ["pnodes", "progrec"], "ignore": ["time", "cens"]}, "poisson", "deviance"),
    ],
)
def test_tables(tmp_path, data, loss, metric):
    scenario = scenario_of(tmp_path, load_gbsg2(), data, "test", "reference")
    scenario |= {"train": {"loss": loss}, "federation": {"holdout": 0.2}}
    with Federation(tmp_path, scenario, free_address()) as federation:
        summary = finish(federation, [])
    assert summary["metric"] == metric and all(site[metric] > 0 for site in summary["sites"])


@pytest.mark.thorough
def test_a_language_model(tmp_path):
    data, name = {"prompt": "question", "text": "answer"}, tiny_gpt2(tmp_path / "gpt2")
    scenario = scenario_of(tmp_path, questions(200), data, "test", "reference")
    with Federation(
        tmp_path, scenario | {"model": {"name": name, "lora": 2}}, free_address()
    ) as federation:
        assert finish(federation, [], f"--model={name}")["metric"] == "perplexity"


@pytest.mark.thorough
def test_fedta_on_text(tmp_path):
    name = tiny_bert(tmp_path / "bert")
    scenario = scenario_of(tmp_path, phrases(600), {"text": "text"}, "test", "reference", "public")
    scenario["model"] = dict.fromkeys(["name", "assistant", "teacher"], name)
    scenario["strategy"] = {"name": "fedta", "warmup_epochs": 1, "assistant_steps": 2}
    address = f"--assistant-address={free_address()}"
    with Federation(tmp_path, scenario, free_address(), address) as federation:
        assistant = federation.assistant(0, f"--model={name}", f"--assistant-model={name}")
        assert len(finish(federation, [assistant], f"--model={name}")["models"]) == 3


def test_a_kit_keeps_its_public_texts_as_they_are(tmp_path):
    texts, schema = ["", " a\0", "ü\n😀", "1.0"], Schema(kind="text", shape=[], classes=["a", "b"])
    (file := tmp_path / "public.npz").write_bytes(
        packed(Examples.of(TextSource(texts), np.arange(4) % 2, schema))
    )
    public = unpacked(file, schema)
    assert public.stored_inputs() == texts and public.labels.tolist() == [0, 1, 0, 1]
    np.savez(file, inputs=np.frombuffer(b'["one"]', np.uint8), labels=np.arange(2))
    with pytest.raises(InputError, match="is damaged"):
        unpacked(file, schema)
