"""The control that does without clients."""

import torch

from fedthorn.strategies.rules.base import Context, Rule, Verdict


class ServerOnly(Rule):
    """A control: the server trains on its reference set, and no client takes part."""

    needs_reference = True
    needs_clients = False

    @property
    def fewest_updates(self) -> int:
        return 0

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        return Verdict(context.reference.step())
