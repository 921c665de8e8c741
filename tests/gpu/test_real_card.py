"""What only a real card can show."""

import pytest
import torch

from tests.support.commands import fedthorn, run_locally, sets, stop_after, summary_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
LEARNS = ["data.partition=iid", "rounds=15", "attack.name=gaussian", "train.lr=0.02"]


@pytest.mark.parametrize(
    "pairs",
    [
        "model.name=cnn",
        "model.name=resnet18",
        "model.name=cnn train.mixed_precision=true",
        "strategy.name=fedta",
    ],
)
def test_a_card_learns(card, tmp_path, pairs):
    assert run_locally(tmp_path, *LEARNS, *pairs.split())["accuracy"] > 0.7


@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_a_round_ends_as_on_the_cpu(card, tmp_path, model):
    pairs = [*LEARNS, f"model.name={model}", "rounds=1", "train.steps=2", "train.lr=0.001"]
    ends = [run_locally(tmp_path / on, *pairs, f"train.device={on}") for on in ("cpu", "cuda")]
    assert ends[1]["loss"] == pytest.approx(ends[0]["loss"], rel=2e-2)


def test_a_deterministic_run_resumes_to_the_same_model(card, tmp_path):
    pairs = [*LEARNS, "model.name=cnn", "rounds=4", "train.deterministic=true"]
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "cut", *pairs, on_round=stop_after(2))
    ends = [run_locally(tmp_path / name, *pairs, resume=True) for name in ("cut", "whole")]
    assert ends[0]["model_sha256"] == ends[1]["model_sha256"]


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_several_actors_share_a_card(tmp_path, device):
    pytest.importorskip("ray")
    pairs = [*LEARNS, "model.name=cnn", f"train.device={device}"]
    fedthorn("simulate", *sets(*pairs), "--workers=2", "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] > 0.7
