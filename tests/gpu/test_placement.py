"""Every rule, attack and task on a card: a real one where there is one, or else a pretend one."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.client.attacks.triggers import TRIGGERS
from fedthorn.client.site import Site
from fedthorn.core.config.catalog import ATTACKS, STRATEGIES, TRANSFORMS
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.learner import Learner
from fedthorn.simulation.together import Together
from fedthorn.strategies import Rule, Thorn, Verdict, aggregate
from tests.support.commands import rounds_of, run_locally, stop_after
from tests.support.parties import Federation
from tests.support.toys import free_port

SMALL = ["rounds=2", "train.steps=2", "data.partition=iid", "data.reference_size=60"]
FEDTA_STEPS = ("teacher", "handdown", "assistant", "student")
FEW = [*SMALL, "federation.clients=7"]


def wide(input_shape, outputs):
    size = int(np.prod(input_shape))
    return nn.Sequential(nn.Flatten(), nn.Linear(size, 4000), nn.ReLU(), nn.Linear(4000, outputs))


def normalised(input_shape, outputs):
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 10)

    def forward(self, images):
        differentiates_in_eval = torch.is_grad_enabled() and not self.training
        assert not (images.is_cuda and differentiates_in_eval and torch.backends.cudnn.enabled)
        return self.head(self.rows(images[:, 0])[0][:, -1])


class NumpyMean(Rule):
    def __call__(self, updates, context):
        return Verdict(torch.from_numpy(updates.cpu().numpy().mean(0)))


def runs(folder, *pairs):
    """A client's error would only cost it its round, so that is looked for."""
    summary = run_locally(folder, *pairs)
    reasons = [one["reason"] for record in rounds_of(folder) for one in record["clients"]]
    assert not [reason for reason in reasons if reason and reason.startswith("failed")]
    return summary


def test_the_pretend_card_refuses_what_cuda_refuses(pretend_card):
    here, there = torch.ones(3), torch.ones(3).to("cuda")
    for wrong in (
        lambda: here + there,
        lambda: here * there.sum(),
        lambda: here[there.long()],
        there.numpy,
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match="card"):
            wrong()
    assert (there * here.sum())[here.long()].cpu().tolist() == [3, 3, 3]
    assert pretend_card.to_host == 12


@pytest.mark.parametrize("name", [*STRATEGIES.built_in, "+".join([*TRANSFORMS.built_in, "median"])])
def test_every_rule(card, tmp_path, name):
    pairs = [f"strategy.name={name}", "attack.name=gaussian", "attack.fraction=0.15"]
    pairs += [f"strategy.{key}_steps=2" for key in FEDTA_STEPS if name == "fedta"]
    runs(tmp_path, *FEW, *pairs, *["strategy.warmup_epochs=0"] * (name == "fedta"))


@pytest.mark.system
@pytest.mark.parametrize("start", range(4))
def test_every_attack(card, tmp_path, start):
    first, *others = [name for name in ATTACKS.built_in if name not in ("none", "malformed")][
        start::4
    ]
    also = [f"attack.also.{name}.fraction=0.1" for name in others]
    pairs = [f"attack.name={first}", "attack.fraction=0.1", *also]
    assert runs(tmp_path, *SMALL, "rounds=1", "federation.clients=10", *pairs)["attackers"]


@pytest.mark.parametrize("trigger", [one for one in TRIGGERS if one not in ("columns", "word")])
def test_every_trigger(card, tmp_path, trigger):
    pairs = ["attack.name=backdoor", f"attack.trigger={trigger}", "rounds=1"]
    assert "backdoor_success" in runs(tmp_path, *FEW, *pairs)


def test_a_table_and_its_trigger(card, tmp_path):
    rows = np.random.default_rng(0).normal(size=(400, 8))
    table = np.column_stack([rows, rows[:, 0] > 0])
    np.savetxt(tmp_path / "t.csv", table, "%g", ",", header="a,b,c,d,e,f,g,h,label", comments="")
    pairs = [f"data.path={tmp_path}/t.csv", "attack.name=backdoor", "attack.trigger=columns"]
    assert "backdoor_success" in runs(tmp_path / "run", *FEW, *pairs)


@pytest.mark.parametrize("task", ["regression", "multi-label", "segmentation"])
def test_every_task(card, tmp_path, task):
    inputs = np.random.default_rng(0).random((300, 1, 8, 8), np.float32)
    labels = {
        "regression": inputs.mean((1, 2, 3)),
        "multi-label": (inputs[:, 0, 0, :3] > 0.5).astype(int),
        "segmentation": (inputs[:, 0] > 0.5).astype(int),
    }
    np.savez(tmp_path / "data.npz", x=inputs, y=labels[task])
    pairs = [f"data.path={tmp_path}/data.npz", f"data.task={task}", "attack.name=label-flip"]
    model = "unet" if task == "segmentation" else "mlp"
    runs(tmp_path / "run", *SMALL, "federation.clients=3", f"model.name={model}", *pairs)


@pytest.mark.parametrize(
    "pairs",
    [
        f"model.name={__file__}:normalised data.augment=true train.class_weights=balanced",
        f"model.name={__file__}:normalised strategy.name=median federation.holdout=0.2",
        f"model.name={__file__}:Recurrent train.optimizer=adam train.keep_state=true",
        "federation.bits=8 attack.name=alie select.keep=best data.validation_size=50",
        "purify.steps=3 purify.max_cost=100",
        f"strategy.name=clip+{__file__}:NumpyMean attack.name=ipm-tuned",
        pytest.param("privacy.epsilon=8", marks=pytest.mark.system),
    ],
    ids=lambda pairs: pairs.replace(__file__, ""),
)
def test_other_settings(card, tmp_path, pairs):
    runs(tmp_path, *FEW, *pairs.split())


@pytest.mark.parametrize("name", ["thorn", "tofi", "centered-clipping"])
def test_a_resumed_state_goes_back_to_the_card(card, tmp_path, name):
    pairs = [*FEW, "federation.per_round=4", f"strategy.name={name}", "server.optimizer=adam"]
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path, *pairs, on_round=stop_after(1))
    assert run_locally(tmp_path, *pairs, resume=True)["rounds"] == 2


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum", "geomedian", "bulyan"])
def test_rules_give_on_a_card_what_they_give_on_the_cpu(card, name):
    updates = torch.randn(11, 700, generator=torch.Generator().manual_seed(0))
    f = {} if "median" in name else {"f": 2}
    result = aggregate(name, updates.to("cuda"), **f)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), aggregate(name, updates, **f), atol=1e-5, rtol=1e-4)


def test_a_strategy_takes_a_weighted_loss_and_examples_that_are_on_the_card(card):
    model, inputs, labels = nn.Linear(4, 2), torch.randn(60, 4), torch.arange(60) % 2
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))
    strategy = Thorn(model, TensorDataset(inputs.to("cuda"), labels.to("cuda")), loss=loss)
    assert strategy.reference.loss() == pytest.approx(loss(model(inputs), labels).item(), rel=1e-3)


@pytest.mark.parametrize(("name", "states"), [("fedavg", 0), ("krum", 0), ("thorn", 3)])
@pytest.mark.parametrize("together", [False, True])
def test_only_the_messages_and_the_checkpoint_cross_to_the_host(
    pretend_card, monkeypatch, tmp_path, name, states, together
):
    monkeypatch.setattr("fedthorn.simulation.worker.Together", lambda: Together(together))
    pairs = [f"model.name={__file__}:wide", f"strategy.name={name}", "rounds=3", "train.lr=0.005"]
    pairs += ["attack.name=sign-flip", "attack.fraction=0.15"]
    crossed = []
    run_locally(tmp_path, *FEW, *pairs, on_round=lambda _: crossed.append(pretend_card.to_host))
    model_bytes = 4 * (65 * 4000 + 4001 * 10)
    # Seven replies, the next model, and Thorn's momentum for the checkpoint.
    assert (crossed[1] - crossed[0]) / model_bytes == pytest.approx(8 + states, abs=0.1)


def test_what_does_not_fit_on_the_card_stays_on_the_host(pretend_card, tmp_path):
    pretend_card.free = 1000
    full = runs(tmp_path / "full", *FEW)
    pretend_card.free = 16 << 30
    assert full["loss"] == pytest.approx(runs(tmp_path / "roomy", *FEW)["loss"], rel=1e-4)


def test_large_images_are_scored_in_batches_that_fit_the_card(pretend_card):
    schema = load_splits(load_scenario(None, [])).schema

    def chunk(channels):
        model = nn.Sequential(nn.Conv2d(1, channels, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return Learner.of(model, schema, TrainSettings(device="cuda")).chunk

    # An eighth of 16 GiB, over the 66 values that an image fills for each channel.
    assert [chunk(10), chunk(2**16)] == [1024, 2**31 // (66 * 2**16 * 4)]


def lose_the_card():
    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered\nCompile with ...")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
    Site.train = lambda *_: fail()


@pytest.mark.system
def test_a_site_whose_card_has_failed_for_good_exits(tmp_path):
    scenario = {"federation": {"clients": 2}, "data": {"partition": "iid"}}
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        federation.server(), federation.client(1)
        (site := federation.client(0, prepare=lose_the_card)).ends_with(1)
    assert "the GPU has failed (CUDA error: device-side assert triggered)" in site.said
