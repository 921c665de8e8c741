"""The demo's clients in plain PyTorch: each has a dozen of scikit-learn's digits."""

from functools import cache

import torch
from contenders.plain import CLIENTS, SAMPLED, STEPS, network, trained

__all__ = ["CLIENTS", "SAMPLED", "initial", "train"]


@cache
def digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    images, labels = (torch.tensor(part[:1257]) for part in load_digits(return_X_y=True))
    return images.float().view(-1, 1, 8, 8) / 8 - 1, labels


def initial(name: str) -> dict:
    return network(name, 8).state_dict()


def train(state: dict, client: int, folder: str, name: str) -> dict:
    batch = tuple(part.tensor_split(CLIENTS)[client] for part in digits())
    return trained(network(name, 8), state, [batch] * STEPS)
