"""The clients' part of FedProx (Li et al., "Federated Optimization in Heterogeneous Networks")."""

from fedthorn.strategies.methods.base import LocalTraining, Method
from fedthorn.strategies.state import State

PROXIMAL_MU = "proximal-mu"
"""As Flower's own FedProx names it, so that clients written for that fit ours."""


class Proximal(Method):
    """Adds `mu / 2` times the squared distance from the model that was sent to the loss."""

    mu: float

    def before_training(self, local: LocalTraining, received: State, state: State) -> LocalTraining:
        sent = local.by_name(local.start.vector)
        return local.corrected(
            lambda name, parameter, gradient: gradient.add_(parameter - sent[name], alpha=self.mu)
        )
