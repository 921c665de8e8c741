"""A GPU beside the CPU, and whether batching a round's ten models into shared kernels would pay."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from harness import Figures, ratio, timed
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from fedthorn.core.config.scenario import ModelSettings, TrainSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.strategies.reference import Reference

CLIENTS, TRAIN = 10, TrainSettings()
SCHEMA = Schema(kind="image", shape=[3, 32, 32], classes=list("0123456789"), mean=[128], std=[64])


def warm_runs(call: Callable[[], object], repeats: int = 3) -> list[Figures]:
    """Each call ends by reading its result, which waits for the card."""
    call()
    return [timed(call) for _ in range(repeats)]


def train_in_turn(learner: Learner, examples: Examples) -> None:
    start = learner.read()
    for client in range(CLIENTS):
        learner.train(start, learner.batches(examples, TRAIN, client), TRAIN, client)


def copies(learner: Learner) -> dict[str, torch.Tensor]:
    return {n: torch.stack([p.detach()] * CLIENTS) for n, p in learner.model.named_parameters()}


def loss_of(learner: Learner, state: dict, inputs: torch.Tensor, labels: torch.Tensor):
    return cross_entropy(functional_call(learner.model, state, inputs), labels)


def train_batched(learner: Learner, examples: Examples) -> None:
    states, gradients = copies(learner), vmap(grad(partial(loss_of, learner)))
    for batches in zip(*(learner.batches(examples, TRAIN, n) for n in range(CLIENTS)), strict=True):
        inputs, labels = map(torch.stack, zip(*batches, strict=True))
        for name, gradient in gradients(states, inputs, labels).items():
            states[name].sub_(gradient, alpha=TRAIN.lr)
    torch.cat([state.flatten(1) for state in states.values()], dim=1).cpu()


@torch.no_grad()
def score_batched(learner: Learner, batch: tuple) -> None:
    vmap(partial(loss_of, learner), in_dims=(0, None, None))(copies(learner), *batch).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=["lenet", "cnn", "resnet18-gn"])
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU, so its benchmark is left out.")
        return
    torch.set_num_threads(1)
    pixels = torch.randint(256, (500, *SCHEMA.shape), dtype=torch.uint8).numpy()
    examples = Examples.of(ArraySource(pixels), torch.randint(10, (500,)).numpy(), SCHEMA)
    for name in options.models:
        core, card = (
            Learner(
                build_model(ModelSettings(name=name), SCHEMA, 0),
                cross_entropy,
                torch.device(device),
            )
            for device in ("cpu", options.device)
        )
        in_turn = warm_runs(partial(train_in_turn, card, examples))
        on_a_core = warm_runs(partial(train_in_turn, core, examples), repeats=1) * len(in_turn)
        ratio(f"{name}, ten clients: one core / {options.device}", on_a_core, in_turn, "seconds")
        batched = warm_runs(partial(train_batched, card, examples))
        ratio(f"{name}, ten clients: in turn / batched", in_turn, batched, "seconds")
        updates = torch.zeros(CLIENTS, card.layout.size)
        in_turn = warm_runs(partial(Reference(card, examples).losses, updates))
        batched = warm_runs(partial(score_batched, card, next(examples.in_order(500, card.device))))
        ratio(f"{name}, ten scores: in turn / batched", in_turn, batched, "seconds")


if __name__ == "__main__":
    main()
