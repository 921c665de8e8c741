"""Training and running a model. Clients, the server and assistants all use this one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.core.config.catalog import import_object
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.examples import Batch, Examples, batches_per_pass
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU
from fedthorn.core.seeds import numpy_generator
from fedthorn.core.tasks.base import Loss
from fedthorn.core.training.chances import reader_of
from fedthorn.core.training.devices import prepared_device
from fedthorn.core.training.finetuning import fixed_modules
from fedthorn.core.training.footprint import activation_bytes
from fedthorn.core.training.optimizers import Optimizer, make_optimizer
from fedthorn.core.training.outputs import precision_of, run_as
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.weights import Layout, Weights, signature

# Small enough that a convolution's activations stay in a CPU's cache.
CPU_CHUNK, GPU_CHUNK = 128, 1024
HEAVY_CHUNK = 32
"""For texts, masks and pretrained models, whose activations would otherwise fill the memory."""
PARTS_OF_CARD = 8
"""A chunk's activations take one. Their gradients and the other workers need the rest."""


class Learner:
    """One model, kept on its device, that takes on whichever weights it is handed."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        device: torch.device = CPU,
        mixed_precision: bool = False,
    ) -> None:
        self.layout = Layout.of(model)
        self.initial_buffers = self.layout.read_buffers(dict(model.named_buffers()))
        self.model = model.to(device)
        self.loss = loss
        self.device = device
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.trained = list(self.named.values())
        self.chunk = CPU_CHUNK if device == CPU else GPU_CHUNK
        self.reader = reader_of(model)
        self.logits: Callable[[Tensor], Tensor] = lambda outputs: outputs
        self.inputs_for: Callable[[Inputs, Tensor], Inputs] = lambda inputs, labels: inputs
        self.max_grad_norm: float | None = None
        self.own_loss: Loss | None = None
        self._fixed, self._modules = fixed_modules(model), list(model.modules())
        self._precision, self._mixed_precision = precision_of(model), mixed_precision
        recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)
        self._recurs_in_cudnn = recurrent and device.type == "cuda"
        self._training_modes: list[bool] = []
        self._is_training = False

    @classmethod
    def of(cls, model: nn.Module, schema: Schema, settings: TrainSettings) -> Learner:
        device, task = prepared_device(settings), schema.task
        own_loss = _imported_loss(settings, device) if settings.has_own_loss else None
        learner = cls(model, own_loss or task.loss(settings), device, settings.mixed_precision)
        learner.logits, learner.inputs_for = task.logits, task.inputs_for
        learner.max_grad_norm = task.max_grad_norm
        if own_loss:
            learner.use_own_loss(own_loss)
        if not schema.shape or schema.resizing or schema.mask_shape:
            learner.chunk = HEAVY_CHUNK
        if device != CPU and schema.kind == "image":
            learner.chunk = min(learner.chunk, learner._images_that_fit(schema.shape))
        return learner

    def use_own_loss(self, loss: Loss) -> None:
        """A user's loss is written for the user's model, so it gets outputs in that one's form."""
        reader, self.own_loss = self.reader, loss
        self.loss = lambda logits, labels: loss(reader.form_in_loss.outputs(logits), labels)

    @cached_property
    def signature(self) -> str:
        return signature(self.model, self.initial_buffers)

    def read(self, device: torch.device = CPU) -> Weights:
        buffers = self.layout.read_buffers(self._buffers(), device)
        return Weights(self.layout.flatten(self.named, device), buffers)

    def write(self, weights: Weights) -> None:
        held, given = self.named | self._buffers(), weights.vector.to(self.device)
        with torch.no_grad():
            for name, values in {**self.layout.unflatten(given), **weights.buffers}.items():
                held[name].copy_(values)

    def run(self, inputs: Inputs, model: Callable[..., Any] | None = None) -> Tensor:
        """The outputs as the model gives them. `model` is ours with other parameters."""
        with self._kernels():
            return run_as(self._precision, self.model if model is None else model, inputs)

    def forward(self, inputs: Inputs, model: Callable[..., Any] | None = None) -> Tensor:
        """The logits, in the task's own form."""
        return self.logits(self.reader.logits(self.model, inputs, partial(self.run, model=model)))

    def loss_on(self, inputs: Inputs, labels: Tensor) -> Tensor:
        return self.loss(self.forward(self.inputs_for(inputs, labels)), labels)

    def loss_with(self, values: Sequence[Tensor], inputs: Inputs, labels: Tensor) -> Tensor:
        """The loss with other values in the place of `trained`, as torch's transforms need it."""
        given = dict(zip(map(id, self.trained), values, strict=True))
        named = {
            name: given[id(one)]
            for prefix, layer in self.model.named_modules()
            for name, one in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if one.requires_grad
        }
        # Torch's own tying never restores the parameters of a layer that is listed twice.
        model = partial(torch.func.functional_call, self.model, named, tie_weights=False)
        return self.loss(self.forward(self.inputs_for(inputs, labels), model), labels)

    def start_training(self) -> None:
        """Training mode, in which frozen layers still keep their statistics."""
        self._is_training = True
        if self._modes() != self._training_modes:  # looking is far quicker than setting
            self.model.train()
            for module in self._fixed:
                module.eval()
            self._training_modes = self._modes()

    def start_scoring(self) -> None:
        self._is_training = False
        if any(self._modes()):
            self.model.eval()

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
        objective: Callable[[Inputs, Tensor], Tensor] | None = None,
        optimizer: Optimizer | None = None,
    ) -> Weights:
        """Take a step on each batch, with a new optimiser unless one is given.

        `objective`, a function of inputs and labels, replaces the plain loss.
        """
        loss = objective or self.loss_on
        steps = (partial(self._backward, loss, batch) for batch in batches)
        return self.descend(start, steps, optimizer or make_optimizer(self.trained, settings), seed)

    def descend(
        self, start: Weights, steps: Iterable[Callable[[], None]], optimizer: Optimizer, seed: int
    ) -> Weights:
        """Each of `steps` gives the parameters their gradients. The result is where `start` is."""
        self.write(start)
        self.start_training()
        with seeded_torch(seed, self.device), torch.enable_grad():
            for set_gradients in steps:
                for parameter in self.trained:
                    parameter.grad = None
                set_gradients()
                optimizer.step()
        return self.read(start.vector.device)

    @torch.no_grad()
    def outputs(self, weights: Weights, examples: Examples) -> Tensor:
        self.write(weights)
        self.start_scoring()
        chunks = examples.in_order(self.chunk, self.device)
        return torch.cat([self.forward(inputs) for inputs, _ in chunks]).cpu()

    def _images_that_fit(self, shape: Sequence[int]) -> int:
        """By the card's size, and not by what is free just now, so that a run repeats."""
        room = torch.cuda.mem_get_info(self.device)[1] // PARTS_OF_CARD
        with suppress(Exception):  # the trial of the model says what is wrong
            each = activation_bytes(self.model, torch.zeros(1, *shape, device=self.device))
            return max(4, room // each)
        return self.chunk

    def _backward(self, objective: Callable[[Inputs, Tensor], Tensor], batch: Batch) -> None:
        objective(*batch).backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.trained, self.max_grad_norm)

    def _kernels(self) -> AbstractContextManager[object]:
        if self._is_training:  # also while a frozen body keeps the model in evaluation mode
            # Scores stay in full precision: rules go by small differences between them.
            # Older torch would cache a weight's cast from a pass that took no gradient.
            cast = partial(torch.autocast, self.device.type, torch.bfloat16, cache_enabled=False)
            return cast() if self._mixed_precision else nullcontext()
        if self._recurs_in_cudnn and torch.is_grad_enabled():
            # cuDNN has gradients of an LSTM or a GRU only in training mode.
            return torch.backends.cudnn.flags(enabled=False)
        return nullcontext()

    def _modes(self) -> list[bool]:
        return [module.training for module in self._modules]

    def _buffers(self) -> dict[str, Tensor]:
        # Looked up each time: a module may replace a buffer where others change it in place.
        return dict(self.model.named_buffers()) if self.layout.buffers else {}


def _imported_loss(settings: TrainSettings, device: torch.device) -> Loss:
    if settings.class_weights is not None:
        raise Problems(("train.class_weights", "cannot go with a loss of your own; weigh in it"))
    named = import_object(settings.loss)
    try:
        loss: Loss = named() if isinstance(named, type) else named
    except Exception as error:
        raise Problems(("train.loss", f"cannot be made without arguments: {error}")) from error
    return on_any_device(loss, device)


def on_any_device(loss: Loss, device: torch.device) -> Loss:
    """A loss may hold tensors. It gets float32 logits, and on the CPU also those from a GPU."""
    if not isinstance(loss, nn.Module):
        return loss
    copies = {one.type: deepcopy(loss).to(one, torch.float32) for one in (CPU, device)}
    return lambda outputs, labels: copies[outputs.device.type](outputs, labels)
