"""One client's work in plain PyTorch, for the peers: our networks, and MNIST as one tensor."""

import gzip
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedthorn.core.training import networks
from fedthorn.core.training.process import keep_freed_memory

CLIENTS, SAMPLED, STEPS, BATCH = 100, 10, 10, 32


@cache
def mnist(folder: str, part: str = "train") -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress(Path(folder, "MNIST/raw", f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images - 33.3) / 78.6, read("labels-idx1", 8).long()


@cache
def network(name: str, side: int = 28) -> torch.nn.Module:
    torch.set_num_threads(1)
    keep_freed_memory()  # the peers get our allocator settings too
    return getattr(networks, name)((1, side, side), 10)


def initial(name: str) -> dict:
    return network(name).state_dict()


def train(state: dict, client: int, folder: str, name: str) -> dict:
    images, labels = (part.chunk(CLIENTS)[client] for part in mnist(folder))
    batches = torch.randperm(len(labels))[: STEPS * BATCH].split(BATCH)
    return trained(network(name), state, ((images[rows], labels[rows]) for rows in batches))


def trained(model: torch.nn.Module, state: dict, batches: Iterable[tuple]) -> dict:
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.state_dict()
