"""Colluders who send one update gain nothing by their number."""

from torch import Tensor

IDENTICAL = 0.999
"""The cosine from which two updates count as copies."""


def copies_among(updates: Tensor) -> Tensor:
    """For each pair of updates, whether they are the same."""
    products = (updates @ updates.T).double().cpu()
    lengths = products.diagonal().sqrt()
    return products > IDENTICAL * lengths.outer(lengths)


def shares_of_copies(alike: Tensor, accepted: Tensor, lowers_loss: Tensor) -> Tensor:
    """Each update's part of one client's weight, which k copies split.

    Copies get no benefit of the doubt: unless they lower the loss, they split only 1/k of it.
    They are not refused, since one of them may be the honest original.
    """
    copies = (alike & accepted).sum(1).clamp(min=1).double()
    return 1 / copies.where(lowers_loss, copies.square())
