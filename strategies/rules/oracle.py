"""The control that knows the attackers."""

from fedthorn.strategies.rules.fedavg import FedAvg


class Oracle(FedAvg):
    """A control: the mean of the honest clients. Simulation only."""

    needs_attackers = True
