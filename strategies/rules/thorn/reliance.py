"""How far the server leans on its clients, and what it may then spare from its own training."""

import torch

from fedthorn.strategies.reference import Reference

CHANCE_TRUST = 0.1
"""What a useless client has, on average, by luck."""
LEAST_TRUST, FULL_TRUST = 0.5, 2.5
"""Between these totals beyond luck, the server goes from learning alone to relying on clients."""
ONE_CLIENT = 0.21
"""Just over the most reliance that one client, or a crowd of near-identical ones, can earn."""
HELD_OUT, FEWEST_TO_SPLIT = 0.4, 100
"""The share of the reference set that only judges, and the smallest set that can spare it."""
PATIENCE = 20
"""The rounds that clients get to earn trust, before the server may train on what judges them."""


def remember(state: dict[str, torch.Tensor], seats: torch.Tensor, trust: torch.Tensor) -> None:
    """Add the trust that this round's clients have together to that of the last few rounds."""
    now = (seats * (trust - CHANCE_TRUST)).sum()
    state["trust"] = state.get("trust", now).lerp(now, 0.2)
    state["rounds"] = state.get("rounds", torch.tensor(0)) + 1


def reliance(state: dict[str, torch.Tensor]) -> float:
    """How far the server relies on its clients: from 0, where it learns alone, to 1."""
    beyond = float(state.get("trust", 0)) - LEAST_TRUST
    return min(1, max(0, beyond / (FULL_TRUST - LEAST_TRUST)))


def held_out(reference: Reference, state: dict[str, torch.Tensor]) -> tuple[Reference, Reference]:
    """The examples that judge the clients, and those that the server trains on.

    On examples that a model has learnt by heart, every honest update looks like damage. But a
    server that learns alone needs all that it has.
    """
    count = len(reference.examples)
    alone = state.get("rounds", 0) >= PATIENCE and reliance(state) <= ONE_CLIENT
    if alone or count < FEWEST_TO_SPLIT:
        return reference, reference
    judges = int(HELD_OUT * count)
    return reference.part(slice(judges)), reference.part(slice(judges, None))
