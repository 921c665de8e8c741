"""The command on each kind of folder, and the card that it writes."""

import hashlib
import json
import os
import re
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn.datasets import load_digits

from fedthorn.api import InputError, export, load_model
from fedthorn.core.files import WriteError
from fedthorn.server.export.markdown import literal, table
from tests.server.export.support import (
    admissions,
    answers_of,
    check_agree,
    columns_for,
)
from tests.support.cases import SMALL_FEDTA, contrary, patients
from tests.support.commands import run_locally, stop_after, summary_of
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system
MARKDOWN = MarkdownIt("commonmark").enable("table")
HOSTILE = ["<img src=x onerror=alert(1)>", "[a](http://b) **c**", "`a` | b \\| c", "```", " a"]


@pytest.mark.parametrize("text", [*HOSTILE, "a\n\n# b", "\x1b[2J\u202e"])
def test_users_text_stays_text_in_markdown(text):
    tokens = MARKDOWN.parse(table(["", "b"], [[literal(text), "end"]]) + f"\n\n{literal(text)}")
    *_, cell, last, paragraph = (one.children for one in tokens if one.type == "inline")
    shown = text if text.isprintable() else text.encode("unicode_escape").decode()
    assert [(one.type, one.content) for one in cell + paragraph] == [("code_inline", shown)] * 2
    assert last[0].content == "end"


def test_a_stopped_private_run_whose_columns_have_any_names(tmp_path, monkeypatch):
    names = {"_0": "probabilities", "ward": HOSTILE[0], "came in": "prediction"}
    frame = admissions().rename(columns=names).replace({"ill": HOSTILE[1]})
    frame.to_csv(tmp_path / "data.csv", index=False)
    keys = [f"data.path={tmp_path}/data.csv", "data.fill_missing=true", "privacy.epsilon=4"]
    keys += ["strategy.name=fedavg", "rounds=3", "train.steps=3", "evaluate_every=1"]
    with pytest.raises(KeyboardInterrupt):
        run_locally(run := tmp_path / "run", *keys, on_round=stop_after(2))
    model, card = tmp_path / "new/model.onnx", tmp_path / "new/model.md"
    fedthorn("export", run, "--out", model, "--month-first")

    predicted = load_model(run).predict(frame.assign(prediction="2024-03-04"))
    answers = answers_of(model, columns_for(model, frame.assign(prediction="03/04/2024")))
    assert list(answers) == ["probabilities_", "prediction_"]
    check_agree({name[:-1]: one for name, one in answers.items()}, predicted)

    text, last = card.read_text(), json.loads((run / "rounds.jsonl").read_text().splitlines()[-1])
    assert f"epsilon {max(one['epsilon'] for one in last['clients']):.3g} at delta" in text
    assert "simulation" in text and "has not finished" in text and f"{last['auroc']:.3f}" in text
    assert hashlib.sha256(model.read_bytes()).hexdigest() in text
    assert not re.search("<(img|a|b)[ >]", MARKDOWN.render(text)) and str(tmp_path) not in text

    for taken in (model, "."):
        with pytest.raises(InputError, match="exists already"):
            export(run, out=taken)
    model.unlink()
    with pytest.raises(InputError, match=r"model\.md exists already"):
        export(run, out=model)
    assert card.read_text() == text

    def fill_the_disk(descriptor):
        if os.fstat(descriptor).st_size > 2 * len(text):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(WriteError, match=r"full/model\.onnx: No space"):
        export(run, out=tmp_path / "full/model.onnx")
    assert not list((tmp_path / "full").iterdir())

    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=re.escape("pip install 'fedthorn[onnx]'")):
        export(run, out=tmp_path / "other.onnx")


@pytest.mark.thorough
def test_a_deployments_server_and_a_site_with_a_model_of_its_own(tmp_path):
    frames = {"test": patients(300, 0), "north": patients(900, 1), "south": contrary(400, 2)}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    scenario = {
        "rounds": 3,
        "data": {"test": "test.csv"},
        "federation": {"clients": 2},
        "strategy": {"name": "fedavg"},
        "model": {"local": "head"},
        "train": {"personalise": 50, "lr": 0.1},
        "select": {"threshold": "f1"},
    }
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        parties = [federation.server()]
        for number, name in enumerate(("north", "south")):
            parties.append(federation.client(number, f"--data={name}.csv", f"--out={name}"))
        for party in parties:
            party.ends_with(0)

    cards, found, frame = {}, {}, frames["south"]
    for name, shared in [("run", False), ("south", False), ("south", True)]:
        model, card = export(tmp_path / name, out=tmp_path / f"{name}{shared}.onnx", shared=shared)
        answers = answers_of(model, columns_for(model, frame))
        check_agree(answers, load_model(tmp_path / name, shared=shared).predict(frame))
        cards[name, shared], found[name, shared] = card.read_text(), answers["probabilities"]
    assert np.abs(found["south", False] - found["south", True]).max() > 0.1
    said = fedthorn("verify", tmp_path / "run", "--kit", federation.kits / "client-0")
    assert re.search("last hash is ([0-9a-f]{64})", said)[1] in cards["run", False]
    assert summary_of(tmp_path / "south")["head"] in cards["south", False]
    scores = json.loads((tmp_path / "south/scores.json").read_text())
    for shared, kind in [(True, "shared"), (False, scores["uses"])]:
        assert (
            f"| AUROC | {scores['models'][kind]['auroc']['value']:.3f} |" in cards["south", shared]
        )
    seed = re.search(r'server_seed = "?(\w+)', (tmp_path / "run/scenario.toml").read_text())[1]
    assert seed not in cards["run", False]


@pytest.mark.thorough
def test_fedtas_teacher(tmp_path):
    run_locally(run := tmp_path / "run", *SMALL_FEDTA)
    model, card = export(run, out=tmp_path / "model.onnx")
    pixels = (load_digits().images[:50, ..., None] * 15).astype(np.uint8)
    check_agree(answers_of(model, {"pixels": pixels}), load_model(run).predict(pixels))
    assert f"{summary_of(run)['models']['teacher']['accuracy']:.1%}" in card.read_text()
