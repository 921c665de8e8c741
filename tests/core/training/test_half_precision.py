"""A half-precision model learns exactly what the same weights in float32 do."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedthorn.api import load_model
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.precision import widen
from tests.support.models import run

SMALL_STEPS = {"rounds": 2, "train.steps": 5, "train.optimizer": "adamw", "train.lr": 2e-5}


class Casting(nn.Module):
    def __init__(self, dtype, cast):
        super().__init__()
        torch.manual_seed(0)
        frozen = nn.Linear(64, 16).requires_grad_(False)
        self.layers = nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(16), nn.Linear(16, 10))
        self.cast, self.mixing = cast, torch.eye(10, dtype=dtype)
        self.to(dtype)

    def forward(self, pixels):
        return self.layers(self.cast(pixels)) @ self.mixing


@pytest.mark.parametrize(
    ("dtype", "cast"),
    [(torch.bfloat16, lambda x: x.to(torch.bfloat16)), (torch.float16, lambda x: x.half())],
)
def test_small_steps_are_kept_through_a_resume_and_in_the_file(tmp_path, dtype, cast):
    def half():
        return Casting(dtype, cast)

    def full():
        model = Casting(torch.float32, lambda x: x)
        model.load_state_dict(half().state_dict())
        return model

    expected = run(tmp_path / "full", SMALL_STEPS, model=full)
    run(tmp_path / "half", SMALL_STEPS | {"rounds": 1}, model=half)
    done = run(tmp_path / "half", SMALL_STEPS, model=half, resume=True)
    assert done.summary["model_sha256"] == expected.summary["model_sha256"]
    (own := half()).load_state_dict(load_file(done.folder / "model.safetensors"))
    pixels, module = torch.randn(5, 1, 8, 8).to(dtype), load_model(done, model=half).module
    torch.testing.assert_close(module(pixels), own.eval()(pixels).float(), atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_signature_is_that_of_the_model_as_it_was_built(dtype):
    built, widened = (Casting(dtype, lambda x: x) for _ in range(2))
    widen(widened)
    assert Learner(widened, None).signature == Learner(built, None).signature
