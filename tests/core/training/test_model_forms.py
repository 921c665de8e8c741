"""Ordinary PyTorch models train, or are refused with the cause before round 1."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedthorn.api import InputError, load_model
from tests.support.cases import patients
from tests.support.models import ADAM, Bag, Linear, run, sequences

SHORT = {"rounds": 2, "train.steps": 5}


def returning(wrap):
    model = Linear()
    model.register_forward_hook(lambda _, given, logits: wrap(logits))
    return model


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), Linear()
        self.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))

    def forward(self, pictures):
        rows = pictures[:, 0]
        return self.head(rows + self.attention(rows, rows, rows, attn_mask=self.mask)[0])


class Versioned(Linear):
    version = 3

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


class Counting(Versioned):
    def forward(self, pixels):
        self.version += self.training
        return super().forward(pixels)


def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))


def observed():
    from torch.ao import quantization

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def frozen_body():
    body = nn.Sequential(nn.Conv2d(1, 16, 6), nn.BatchNorm2d(16, affine=False), nn.Flatten())
    return nn.Sequential(body.requires_grad_(False), nn.BatchNorm1d(144), nn.Linear(144, 10))


@pytest.mark.system
def test_the_form_of_the_outputs_makes_no_difference(tmp_path):
    forms = [
        lambda logits: logits,
        lambda logits: (logits, logits.mean()),
        lambda logits: {"features": -logits, "logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
    ]
    runs = [
        run(tmp_path / str(number), SHORT, model=lambda form=form: returning(form))
        for number, form in enumerate(forms)
    ]
    assert len({one.summary["model_sha256"] for one in runs}) == 1


@pytest.mark.parametrize("model", [Masked, Versioned, lazy])
def test_it_trains_under_thorn_and_loads_again(tmp_path, model):
    done = run(tmp_path, model=model)
    assert done.summary["accuracy"] > 0.8
    loaded = load_model(done, model=model).module.state_dict()
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(loaded[name], tensor)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": observed}, "observers for quantisation"),
        ({"model": Counting}, "_extra_state, which is no tensor"),
        ({"model": lambda: returning(lambda out: {"a": out, "b": out})}, "no logits can be found"),
        ({"model": lambda: Linear().requires_grad_(False)}, "no parameter to train"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "must return one number"),
        ({"loss": nn.BCELoss}, "train.loss fails"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run(tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_one_logit_learns_as_under_torchs_binary_cross_entropy(tmp_path):
    def binary(logits, labels):
        return binary_cross_entropy_with_logits(logits[:, 0], labels.float())

    torch.manual_seed(0)
    given = {"model": nn.Linear(12, 1), "data": patients(1500, 0), "rule": "fedavg"}
    ours, torchs = run(tmp_path / "ours", **given), run(tmp_path / "torch", loss=binary, **given)
    assert ours.summary["auroc"] > 0.8
    torch.testing.assert_close(*(load_file(r.folder / "model.safetensors") for r in (ours, torchs)))


def test_a_loss_of_ones_own_trains_and_is_reported(tmp_path):
    def doubled(logits, labels):
        return 2 * cross_entropy(logits, labels)

    plain = run(tmp_path / "plain", SHORT | {"train.lr": 0.125}, rule="fedavg").summary
    own = run(tmp_path / "own", SHORT | {"train.lr": 0.0625}, rule="fedavg", loss=doubled).summary
    assert own["accuracy"] == plain["accuracy"]
    assert own["loss"] == pytest.approx(2 * plain["loss"])


class Collating(list):
    @staticmethod
    def collate_fn(examples):
        tokens = pad_sequence([torch.tensor(ids) for ids, _ in examples], batch_first=True)
        return tokens, (tokens > 0).float(), torch.tensor([label for _, label in examples])


@pytest.mark.system
def test_dicts_tuples_and_a_collate_function_give_one_model_under_thorn(tmp_path):
    forms = [
        sequences(lambda tokens, mask, label: {"mask": mask, "label": label, "tokens": tokens}),
        sequences(lambda tokens, mask, label: ({"tokens": tokens, "mask": mask}, label)),
        sequences(lambda tokens, mask, label: (tokens, mask, label)),
        Collating(sequences(lambda tokens, _, label: (tokens.tolist(), label))),
    ]
    runs = [run(tmp_path / str(n), ADAM, model=Bag, data=one) for n, one in enumerate(forms)]
    assert runs[0].summary["accuracy"] > 0.95
    assert len({one.summary["model_sha256"] for one in runs}) == 1


def test_an_example_whose_label_is_ignored_is_neither_learnt_nor_scored(tmp_path):
    known = [(x, int(x[0] > 0)) for x in torch.randn(600, 3, generator=torch.manual_seed(0))]
    ignored = [(torch.full((3,), 50.0), -100)] * 40
    first, second = (
        run(
            tmp_path / name, SHORT, sites=[own, own], test=known[300:] + more, reference=own
        ).summary
        for name, more in [("known", []), ("mixed", ignored)]
        for own in [known[:300] + more]
    )
    assert (first["model_sha256"], first["examples"]) == (second["model_sha256"], 300)
    assert second["examples"] == 300


@pytest.mark.parametrize("rule", ["fedavg", "thorn"])
def test_frozen_layers_keep_their_statistics_and_never_travel(tmp_path, rule):
    done = run(tmp_path, SHORT, model=(start := frozen_body()), rule=rule)
    before, after = start.state_dict(), load_file(tmp_path / "model.safetensors")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert "1.running_mean" in moved and not any(name.startswith("0.") for name in moved)
    sent = sum(after[name].nbytes for name in moved)
    assert sent < done.rounds[0]["bytes_up"] / 4 < sent + after["0.0.weight"].nbytes


def test_a_resume_on_other_frozen_weights_is_refused(tmp_path):
    run(tmp_path, SHORT, model=frozen_body())
    with pytest.raises(InputError, match="no longer the one"):
        run(tmp_path, SHORT | {"rounds": 3}, model=frozen_body(), resume=True)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("nested", [False, True])
def test_starting_weights_as_torch_saves_them(tmp_path, prefix, nested):
    start = frozen_body().state_dict()
    state = {prefix + name: tensor for name, tensor in start.items()}
    torch.save({"epoch": 3, "state_dict": state} if nested else state, tmp_path / "start.pt")
    changes = {"rounds": 1, "model.weights": tmp_path / "start.pt"}
    done = run(tmp_path / "run", changes, model=frozen_body, rule="fedavg")
    saved = load_file(done.folder / "model.safetensors")
    assert torch.equal(saved["0.0.weight"], start["0.0.weight"])


def test_a_file_of_weights_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 0)

    torch.save({"weight": Planted()}, tmp_path / "start.pt")
    with pytest.raises(InputError, match=r"save the weights with torch\.save"):
        run(tmp_path / "run", {"model.weights": tmp_path / "start.pt"})
    assert not (tmp_path / "ran.npy").exists()
