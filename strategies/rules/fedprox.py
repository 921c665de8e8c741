"""FedProx (Li et al., "Federated Optimization in Heterogeneous Networks")."""

from fedthorn.core.config.limits import RateOrZero
from fedthorn.strategies.methods.proximal import PROXIMAL_MU
from fedthorn.strategies.rules.fedavg import FedAvg


class FedProx(FedAvg):
    """The mean, of clients that are held near the model that they were sent."""

    mu: RateOrZero = 0.01
    """Clients add `mu / 2` times the squared distance from that model to their loss."""

    @property
    def client_config(self) -> dict[str, float]:
        return {PROXIMAL_MU: self.mu}
