"""Building the model that a scenario names, and its weights as a file."""

import inspect
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from fedthorn.core.config.catalog import MODELS
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.files import LOCAL_COPIES
from fedthorn.core.seeds import derive
from fedthorn.core.training.randomness import seeded_globals


def build_model(name: str, schema: Schema, seed: int, weights: str | None = None) -> nn.Module:
    """Every party builds the same starting weights, so frozen layers need never be sent."""
    factory = MODELS.load(name)
    offered = {"input_shape": tuple(schema.shape), "outputs": schema.outputs}
    try:
        wanted = inspect.signature(factory).parameters
        with seeded_globals(derive(seed, "model")):
            model = factory(**{key: value for key, value in offered.items() if key in wanted})
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"building {name} failed: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{name} has no parameter to train")
    if weights is not None:
        load_weights(model, Path(weights))
    return model


def build_models(
    scenario: Scenario, schema: Schema, tiers: Iterable[str] = ("student", "assistant", "teacher")
) -> dict[str, nn.Module]:
    """FedTA's own network for each tier. The student is the model that the clients train."""
    named, seed = scenario.model, scenario.seed
    return {
        tier: build_model(named.name, schema, seed, named.weights)
        if tier == "student"
        else build_model(getattr(named, tier), schema, derive(seed, tier))
        for tier in tiers
    }


class Nested(nn.Module):
    """A larger FedTA model: the mean of the student's outputs and its own network's."""

    def __init__(self, student: nn.Module, own: nn.Module) -> None:
        super().__init__()
        self.student, self.own = student, own

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = [part(in_precision_of(part, inputs)).float() for part in (self.student, self.own)]
        return torch.stack(outputs).mean(0)


def in_precision_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return inputs.to(next(model.parameters()).dtype) if inputs.is_floating_point() else inputs


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        state = safetensors.torch.load_file(LOCAL_COPIES.get(path, path))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from None
    # Savers often keep a tied tensor under only one of its names.
    held = model.state_dict(keep_vars=True)
    stored = {id(held[name]): tensor for name, tensor in state.items() if name in held}
    tied = {name: stored[id(tensor)] for name, tensor in held.items() if id(tensor) in stored}
    try:
        model.load_state_dict(state | tied)
    except RuntimeError as error:
        causes = "; ".join(line.strip() for line in str(error).splitlines()[1:])
        raise InputError(f"{path} does not fit the model: {causes}") from None


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The whole `state_dict` as safetensors wants it: on the CPU, contiguous, nothing shared."""
    return {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in model.state_dict().items()
    }
