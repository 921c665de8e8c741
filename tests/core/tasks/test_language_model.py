"""The task `language-model`, against plain transformers and peft."""

import csv
import io

import numpy as np
import pytest
import torch

from fedthorn.api import load_model, simulate
from fedthorn.core.config.sections import ModelSettings, TrainSettings
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.language_model import label_of
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from tests.support.commands import example
from tests.support.language import END, SOUNDS, plain_perplexity, questions, tiny_gpt2
from tests.support.models import tiny_bert
from tests.support.parties import fedthorn

pytestmark = pytest.mark.system

ANSWERING = {"data.prompt": "question", "data.text": "answer"}
BRIEF = {"rounds": 1, "federation.clients": 2, "strategy.name": "fedavg", "train.steps": 3}
PROMPTED = Schema(
    kind="text", shape=[], classes=None, task_name="language-model", text="q", label="a"
)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


def run(out, overrides, model, data=None, **arguments):
    data = questions(200) if data is None else data
    options = {"engine": "local", "progress": False} | arguments
    return simulate(BRIEF, out=out, overrides=overrides, model=model, data=data, **options)


def plain(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = name.removeprefix("hf:")
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def learner_of(name, **fields):
    schema = PROMPTED.model_copy(update=fields)
    return Learner.of(build_model(ModelSettings(name=name), schema, 0), schema, TrainSettings())


@pytest.mark.parametrize("prompted", [True, False])
def test_peft_loads_the_adapter_and_gives_the_same_perplexity(tmp_path, gpt2, prompted):
    import peft

    keys = ANSWERING if prompted else {"data.task": "language-model", "data.text": "question"}
    rows = questions(260).drop_duplicates()
    train, test = rows[30:], rows[:30]
    changes = keys | {"model.lora": 2, "train.lr": 0.05, "data.max_tokens": 16}
    done = run(tmp_path, changes, gpt2, train, test=test)
    base, tokenizer = plain(gpt2)
    texts = (test.question, test.answer) if prompted else ([""] * len(test), test.question)
    before = plain_perplexity(base, tokenizer, *texts)
    tuned = peft.PeftModel.from_pretrained(base, done.folder / "adapter")
    assert done.summary["metric"] == "perplexity" and done.summary["perplexity"] < 0.99 * before
    expected = plain_perplexity(tuned, tokenizer, *texts)
    assert done.summary["perplexity"] == pytest.approx(expected, rel=1e-4)
    model = load_model(done)
    assert model.score(test)["perplexity"] == pytest.approx(expected, 1e-4)

    # Prompts of unequal length share a batch, and each gets what it would alone.
    starts = ["wet dry old red cat", "sad owl"]
    for start, written in zip(starts, model.predict(starts)["prediction"], strict=True):
        ids = torch.tensor([[0, *tokenizer.encode(start + "\n" * prompted)]])
        alone = tuned.generate(input_ids=ids, max_new_tokens=16, do_sample=False, pad_token_id=1)
        assert written == tokenizer.decode(alone[0, ids.shape[1] :], True)


@pytest.mark.thorough
def test_thorn_takes_the_weight_of_a_site_with_shuffled_answers(tmp_path, gpt2):
    changes = ANSWERING | {"rounds": 14, "federation.clients": 4, "strategy.name": "thorn"}
    changes |= {"train.steps": 10, "train.batch_size": 16, "train.lr": 0.01}
    changes |= {"attack.name": "wrong-label", "attack.fraction": 0.25}
    done = run(tmp_path, changes, gpt2, questions(600))
    weights = {one["id"]: one["weight"] for one in done.rounds[-1]["clients"]}
    assert [client for client in weights if weights[client] < 0.1] == done.summary["attackers"]
    assert done.summary["perplexity"] < 1.1  # blind to the prompt, it would be 6 ** (1 / 4)
    asked = [f"--text=old wet {animal}" for animal in SOUNDS]
    rows = csv.DictReader(io.StringIO(fedthorn("predict", done.folder, *asked)))
    assert [row["prediction"] for row in rows] == [f"{one} it says" for one in SOUNDS.values()]


def test_a_large_batch_runs_in_parts_with_the_same_gradient(gpt2, monkeypatch):
    learner, rows = learner_of(gpt2), questions(12)
    inputs = list(rows.question), list(rows.answer)
    sizes, head = [], learner.model.get_output_embeddings()
    head.register_forward_hook(lambda _, given, logits: sizes.append(logits.numel()))

    def gradient():
        loss = learner.loss(learner.forward(inputs), None)
        return torch.cat([one.ravel() for one in torch.autograd.grad(loss, learner.trained)])

    learner.start_scoring()
    whole, (all_logits,) = gradient(), sizes
    assert all_logits == 12 * 4 * head.out_features  # only the answers' three words and end
    monkeypatch.setattr("fedthorn.core.hubs.causal.MOST_LOGITS", all_logits // 2)
    sizes.clear()
    assert torch.allclose(gradient(), whole, atol=1e-6) and max(sizes) <= all_logits // 2


def test_a_long_prompt_loses_its_start_and_a_special_tokens_name_stays_text(gpt2):
    learner = learner_of(gpt2, max_tokens=9)
    learner.start_scoring()
    prompts = ["old " * 50 + "sad wet cat", "red " * 50 + "sad wet cat", "cat", "cat"]
    outputs = learner.forward((prompts, ["moo it says"] * 2 + ["moo " * 50, END]))
    assert torch.allclose(outputs[0], outputs[1])
    room = 9 - 1 - len(plain(gpt2)[1].encode("cat\n"))
    assert outputs[:, 2].tolist() == [4, 4, room, room] and room > 2  # as one token, END gives 2


def test_false_labels_change_the_answers_that_are_learnt():
    task, answers = PROMPTED.task, ["a b", "c d", "a b", "e"]
    labels = torch.tensor([*map(label_of, answers)])

    def learnt(labels, count=4):
        return task.inputs_for((list("wxyz")[:count], answers[:count]), labels)[1]

    assert learnt(labels) == answers
    flipped = learnt(task.flipped(labels))
    assert set(flipped) == set(answers) and all(np.array(flipped) != answers)
    shuffled = learnt(task.random_labels(labels, torch.Generator().manual_seed(1)))
    assert shuffled != answers and sorted(shuffled) == sorted(answers)
    assert learnt(task.flipped(labels[:1]), 1) == ["b a"]  # as under privacy, in a batch of one


def test_it_trains_with_privacy_under_thorn(tmp_path, gpt2):
    changes = ANSWERING | {"privacy.epsilon": 8.0, "strategy.name": "thorn", "train.lr": 0.02}
    done = run(tmp_path, changes | {"train.batch_size": 8}, gpt2)
    untrained = plain_perplexity(*plain(gpt2), *questions(30).to_numpy().T)
    assert done.summary["privacy"]["epsilon"] <= 8 and done.summary["flagged"] == []
    assert done.summary["perplexity"] < 0.9 * untrained


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy.name": "fedta"}, "fedta distils a model's logits"),
        ({"purify.enabled": True}, "purify: distils a model's logits"),
        ({"data.label": "answer"}, "name the column to write in data.text"),
        ({"data.prompt": "questions"}, "has no column 'questions'"),
        ({"data.task": "classification"}, "data.prompt: is for the task language-model"),
        ({"train.loss": "mse"}, "language-model takes cross-entropy, not mse"),
        ({"attack.name": "backdoor"}, "a backdoor needs classes"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, gpt2, changes, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, ANSWERING | changes, gpt2)


def test_an_empty_answer_and_a_model_that_sees_ahead_are_refused(tmp_path, gpt2):
    rows = questions(200)
    rows.loc[7, "answer"] = " "
    with pytest.raises(InputError, match=r"row 7, column 'answer' is empty; set data.drop_unl"):
        run(tmp_path / "run", ANSWERING, gpt2, rows)
    with pytest.raises(InputError, match="does not write from left to right"):
        learner_of(tiny_bert(tmp_path / "bert"))


@pytest.mark.thorough
def test_the_example(tmp_path):
    """Cut to one short round."""
    folder = example("language-model", tmp_path)
    test = (folder / "data/test.csv").read_text().splitlines()[:11]
    (folder / "data/test.csv").write_text("\n".join(test))
    changes = {"rounds": 1, "federation.per_round": 1, "strategy.name": "fedavg"}
    options = {"out": tmp_path / "run", "engine": "local", "progress": False}
    done = simulate(folder / "scenario.toml", overrides=changes, **options)
    texts = zip(*csv.reader(test[1:]), strict=True)
    untuned = plain_perplexity(*plain("hf:distilbert/distilgpt2"), *texts)
    assert done.summary["perplexity"] < 0.8 * untuned
