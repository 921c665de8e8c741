"""Training and running a model. Clients, the server and assistants all use this one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from fedthorn.core.config.scenario import TrainSettings
from fedthorn.core.data.examples import CPU, Batch, Examples, batches_per_pass
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.seeds import numpy_generator
from fedthorn.core.tasks.base import Loss
from fedthorn.core.training.models import in_precision_of
from fedthorn.core.training.optimizers import Optimizer, make_optimizer
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.weights import Layout, Weights, signature

# Small enough that a convolution's activations stay in a CPU's cache.
CPU_CHUNK, GPU_CHUNK = 128, 1024
PROBE_STEPS = 10
"""A buffer that this many training steps leave as it was counts as constant."""


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else CPU
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"train.device is {name}, but torch finds no such GPU here")
    return device


class Learner:
    """One model, kept on its device, that takes on whichever weights it is handed."""

    def __init__(self, model: nn.Module, loss: Loss, device: torch.device = CPU) -> None:
        self.layout = Layout.of(model)
        self.initial_buffers = self.layout.read_buffers(dict(model.named_buffers()))
        self.model = model.to(device)
        self.loss = loss
        self.device = device
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.chunk = CPU_CHUNK if device == CPU else GPU_CHUNK
        self.signature = signature(model)

    @classmethod
    def of(cls, model: nn.Module, schema: Schema, settings: TrainSettings) -> Learner:
        return cls(model, schema.task.loss(settings), choose_device(settings.device))

    def read(self) -> Weights:
        return self.layout.weights(self._tensors())

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        held = self._tensors()
        given = self.layout.unflatten(weights.vector.to(self.device)) | dict(weights.buffers)
        for name, tensor in given.items():
            held[name].copy_(tensor)

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the model in its own precision; losses are never taken in half precision."""
        outputs: Tensor = self.model(in_precision_of(self.model, inputs))
        return outputs.float()

    def batches(self, examples: Examples, settings: TrainSettings, seed: int) -> Iterable[Batch]:
        """One round's worth of training batches."""
        steps = settings.steps
        if settings.epochs is not None:
            steps = settings.epochs * batches_per_pass(len(examples), settings.batch_size)
        generator = numpy_generator(seed, "batches")
        return examples.training_batches(settings.batch_size, steps, generator, self.device)

    def train(
        self,
        start: Weights,
        batches: Iterable[Batch],
        settings: TrainSettings,
        seed: int,
        *,
        proximal_mu: float = 0.0,
        objective: Callable[[Tensor, Tensor], Tensor] | None = None,
        optimizer: Optimizer | None = None,
    ) -> Weights:
        """Take a step on each batch, with a new optimiser unless one is given.

        `objective`, a function of inputs and labels, replaces the plain loss.
        """
        self.write(start)
        self.model.train()
        optimizer = optimizer or make_optimizer(self.trained, settings)
        anchors = [(p, p.detach().clone()) for p in self.trained] if proximal_mu else []
        with seeded_torch(seed, self.device), torch.enable_grad():
            for inputs, labels in batches:
                for parameter in self.trained:
                    parameter.grad = None
                (objective or self._plain_objective)(inputs, labels).backward()
                for parameter, anchor in anchors:
                    if parameter.grad is not None:
                        parameter.grad.add_(parameter.detach() - anchor, alpha=proximal_mu)
                optimizer.step()
        return self.read()

    @torch.no_grad()
    def outputs(self, weights: Weights, examples: Examples) -> Tensor:
        self.write(weights)
        self.model.eval()
        chunks = examples.in_order(self.chunk, self.device)
        return torch.cat([self.forward(inputs) for inputs, _ in chunks]).cpu()

    def check(self, examples: Examples) -> None:
        """Refuse a model that does not fit the data, before any round is spent on it."""
        schema = examples.schema
        inputs, _ = next(examples.in_order(2, self.device))
        try:
            self.model.eval()
            shape = list(self.forward(inputs).shape[1:]) or [1]
        except Exception as error:
            raise InputError(
                f"the model fails on inputs of shape {schema.shape}: {error}"
            ) from error
        if shape != [schema.outputs]:
            raise InputError(
                f"the model gives outputs of shape {shape}, but the data needs [{schema.outputs}]"
            )
        before, settings = self.read(), TrainSettings(steps=1, batch_size=2)
        try:
            self.train(before, self.batches(examples, settings, 0), settings, 0)
        except Exception as error:
            raise InputError(f"the model cannot be trained: {error}") from error
        self.write(before)

    def constant_buffers(self, examples: Examples) -> dict[str, Tensor]:
        """The buffers that training leaves alone, such as masks and a frozen BatchNorm's."""
        before, settings = self.read(), TrainSettings(steps=1, batch_size=2)
        constant, weights = dict(before.buffers), before
        for step in range(PROBE_STEPS):
            if constant:
                weights = self.train(
                    weights, self.batches(examples, settings, step), settings, step
                )
                constant = {n: b for n, b in constant.items() if _same(b, weights.buffers[n])}
        self.write(before)
        return constant

    def _plain_objective(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.forward(inputs), labels)

    def _tensors(self) -> dict[str, Tensor]:
        # Looked up each time: a module may replace a buffer where others change it in place.
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
