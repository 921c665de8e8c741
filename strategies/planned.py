"""What the ServerApp asks of a Strategy that it builds from a scenario."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedthorn.core.learner import Learner
from fedthorn.core.log import log
from fedthorn.core.scenario import Scenario
from fedthorn.core.weights import Weights
from fedthorn.strategies.judge import Outcome


@dataclass
class RoundReport:
    clients: list[Outcome] = field(default_factory=list)
    bytes_up: int = 0
    bytes_down: int = 0
    note: str | None = None
    tiers: dict[str, Any] | None = None


class PlannedStrategy(Strategy):
    """A Strategy that also reports its rounds, names its models, and can be saved and restored."""

    scenario: Scenario
    report: RoundReport
    """On the last round."""
    sites: list[dict[str, Any]] | None = None
    """What clients said of the model in the last evaluation."""

    @abstractmethod
    def initial_arrays(self) -> ArrayRecord: ...

    @abstractmethod
    def models(self, arrays: ArrayRecord) -> dict[str, tuple[Learner, Weights]]:
        """What to evaluate and save, by name. The first is the run's result."""

    @abstractmethod
    def signature(self) -> str:
        """Of the models that a node must have in order to join."""

    @abstractmethod
    def save_state(self) -> dict[str, Tensor]:
        """All that the next round depends on, apart from the arrays."""

    @abstractmethod
    def load_state(self, state: dict[str, Tensor]) -> None: ...

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        log.info("\t└──> %r", self.scenario.strategy)


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `with_prefix`."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}
