"""The Strategy of a scenario whose clients talk to the server itself."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.codec import Codec
from fedthorn.core.data.splits import Splits
from fedthorn.core.learner import Learner
from fedthorn.core.messages import ARRAYS, CONFIG, COUNT, Orders, from_record, to_record
from fedthorn.core.models import build_model
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import derive
from fedthorn.core.settings import Problems
from fedthorn.core.weights import Weights
from fedthorn.strategies.exchange import Exchange
from fedthorn.strategies.gate import Gate, read_figures
from fedthorn.strategies.judge import Judge
from fedthorn.strategies.planned import PlannedStrategy, RoundReport
from fedthorn.strategies.reference import Reference, warn_if_thin
from fedthorn.strategies.rules.base import Rule
from fedthorn.strategies.sampling import draw

SITE_FIGURES = {COUNT: "examples", "loss": "loss", "accuracy": "accuracy", "rmse": "rmse"}


class FlatStrategy(PlannedStrategy):
    def __init__(self, scenario: Scenario, splits: Splits) -> None:
        self.scenario = scenario
        self.rule: Rule = scenario.strategy.build()
        model = build_model(
            scenario.model.name, splits.schema, scenario.seed, scenario.model.weights
        )
        self.learner = Learner.of(model, splits.schema, scenario.train)
        self.learner.check(splits.test)
        constants = self.learner.constant_buffers(splits.test)
        self.codec = Codec(self.learner.layout, scenario.federation.bits, constants)
        self._initial = self.learner.read()
        reference = None
        if self.rule.needs_reference:
            if not len(splits.reference):
                needs = f"is 0, but {scenario.strategy.name} needs a reference set"
                raise Problems(("data.reference_size", needs))
            warn_if_thin(splits.reference, "reference")
            reference = Reference(self.learner, splits.reference)
        self.judge = Judge(Gate(self.codec), self.rule, reference)

    def initial_arrays(self) -> ArrayRecord:
        return to_record(self.learner.layout.tensors(self._initial))

    def models(self, arrays: ArrayRecord) -> dict[str, tuple[Learner, Weights]]:
        return {"model": (self.learner, self.learner.layout.weights(from_record(arrays)))}

    def signature(self) -> str:
        return self.learner.signature

    def save_state(self) -> dict[str, Tensor]:
        return self.judge.state

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.judge.state = state

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        scenario, nodes = self.scenario, []
        if self.judge.reference is not None:
            self.judge.reference.elsewhere = getattr(grid, "score", None)
        if self.rule.needs_clients:
            seed = derive(scenario.secret_seed, "sample", server_round)
            nodes = draw(grid.get_node_ids(), scenario.federation.per_round, seed)
        return self._send(MessageType.TRAIN, server_round, arrays, grid, nodes)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, None]:
        scenario, exchange = self.scenario, self._exchange
        informed = scenario.strategy.informed or self.rule.needs_attackers
        ruling = self.judge(
            self._weights,
            exchange.receive(replies),
            self._orders.train,
            derive(scenario.secret_seed, "rule", server_round),
            scenario.attackers(server_round) if informed else (),
        )
        ruling.log(server_round)
        self.report = RoundReport(
            ruling.outcomes, exchange.bytes_up, exchange.bytes_down, ruling.note
        )
        return to_record(self.learner.layout.tensors(ruling.weights)), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = sorted(grid.get_node_ids()) if self.scenario.federation.holdout else []
        return self._send(MessageType.EVALUATE, server_round, arrays, grid, nodes)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        self.sites = []
        for client, content in self._exchange.receive(replies).contents.items():
            said = read_figures(content)
            figures = {ours: said[name] for name, ours in SITE_FIGURES.items() if name in said}
            self.sites.append({"id": client} | figures)
        return None

    def _send(
        self, kind: str, server_round: int, arrays: ArrayRecord, grid: Grid, nodes: list[int]
    ) -> list[Message]:
        scenario = self.scenario
        train = scenario.train.in_round(server_round, scenario.rounds)
        self._orders = Orders(server_round, train, self.codec.bits, self.rule.proximal_mu)
        self._weights = self.learner.layout.weights(from_record(arrays))
        if self.codec.packed or self.codec.constants:
            arrays = to_record(self.codec.encode(self._weights))
        content = RecordDict({ARRAYS: arrays, CONFIG: self._orders.record()})
        self._exchange = Exchange(grid, kind, server_round, [(node, content) for node in nodes])
        return self._exchange.messages
