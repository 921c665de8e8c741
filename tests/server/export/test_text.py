"""The code on a text model's card, which uses only transformers, gives what `predict` gives."""

import re
from textwrap import dedent

import numpy as np
import pytest

from fedthorn.api import InputError, export, load_model
from tests.server.export.support import trained
from tests.support.cases import thorough
from tests.support.language import questions, tiny_gpt2
from tests.support.models import phrases, tiny_bert

pytestmark = pytest.mark.system
TEXTS = ["the old cat", "nice [SEP] soup <|endoftext|>", "a " * 40 + "dog", "rice"]


def follow_card(card, monkeypatch, **given):
    monkeypatch.chdir(card.parents[1])
    exec(dedent("".join(re.findall(r"^    .*\n", card.read_text(), re.MULTILINE))), given)
    return given


def test_a_classifier_with_lora_merged(tmp_path, monkeypatch):
    keys = {"data.text": "text", "data.max_tokens": 8, "model.lora": 2, "train.lr": 0.02}
    run = trained(tmp_path, keys, data=phrases(), model=tiny_bert(tmp_path / "bert"))
    with pytest.raises(InputError, match="name a folder"):
        export(run, out=tmp_path / "model.onnx")
    folder, card = export(run, out=tmp_path / "shipped")
    with pytest.raises(InputError, match="exists already"):
        export(run, out=folder)

    found, wanted = follow_card(card, monkeypatch, texts=TEXTS), load_model(run).predict(TEXTS)
    assert found["model"].config.id2label == {0: "food", 1: "pets"}
    assert np.ptp(wanted["p(pets)"]) > 0.05
    np.testing.assert_allclose(found["probabilities"][:, 1], wanted["p(pets)"], atol=1e-4)
    assert not any("lora" in name for name in found["model"].state_dict())
    assert not any(bytes(tmp_path) in file.read_bytes() for file in folder.iterdir())
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("case", ["bert", *thorough("gpt2", "counts")])
def test_numbers_come_in_the_datas_own_unit(tmp_path, monkeypatch, case):
    frame = phrases().eval("label = 20 + 7 * (label == 'pets')")
    keys = {"data.text": "text", "data.task": "counts" if case == "counts" else "regression"}
    model = (tiny_gpt2 if case == "gpt2" else tiny_bert)(tmp_path / "base")
    run = trained(tmp_path, keys | {"train.lr": 0.003}, data=frame, model=model)
    found = follow_card(export(run, out=tmp_path / "shipped")[1], monkeypatch, texts=TEXTS)
    wanted = load_model(run).predict(TEXTS)["prediction"]
    np.testing.assert_allclose(found["prediction"][:, 0], wanted, rtol=0, atol=1e-4)
    assert (found["prediction"] is found["logits"]) == (case == "bert")  # so a pipeline is right


@pytest.mark.thorough
def test_fedtas_nested_teacher_is_two_folders(tmp_path, monkeypatch):
    keys = {"data.text": "text", "strategy.name": "fedta", "federation.assistants": 2}
    keys |= {"data.public_size": 40, "strategy.warmup_epochs": 1}
    tiers = enumerate(["name", "assistant", "teacher"])
    keys |= {f"model.{tier}": tiny_bert(tmp_path / tier, seed) for seed, tier in tiers}
    run = trained(tmp_path, keys, data=phrases())
    _, card = export(run, out=tmp_path / "shipped")
    logits = follow_card(card, monkeypatch, texts=TEXTS)["logits"]
    card.write_text(card.read_text().replace("shipped/student", "shipped/teacher"))
    logits = (logits + follow_card(card, monkeypatch, texts=TEXTS)["logits"]) / 2
    wanted = load_model(run).predict(TEXTS)["p(pets)"]
    np.testing.assert_allclose(logits.softmax(1)[:, 1], wanted, atol=1e-4)


def test_a_language_model_writes_the_same(tmp_path, monkeypatch):
    keys = {"data.task": "language-model", "data.prompt": "question", "data.text": "answer"}
    keys |= {"data.max_tokens": 12, "model.lora": 4, "train.lr": 0.03}
    run = trained(tmp_path, keys, data=questions(120), model=tiny_gpt2(tmp_path / "gpt2"))
    _, card = export(run, out=tmp_path / "shipped")
    wanted = load_model(run).predict(TEXTS)["prediction"]
    assert any(wanted) and "| perplexity |" in card.read_text()
    assert [follow_card(card, monkeypatch, prompt=one)["prediction"] for one in TEXTS] == wanted
