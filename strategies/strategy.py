"""The adapter between Flower's messages and a rule."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from fedthorn.core.codec import Codec
from fedthorn.core.data.datasets import in_memory
from fedthorn.core.errors import InputError
from fedthorn.core.learner import Learner, choose_device
from fedthorn.core.log import log
from fedthorn.core.losses import Loss
from fedthorn.core.messages import (
    ARRAYS,
    CONFIG,
    COUNT,
    PROXIMAL_MU,
    ROUND,
    from_record,
    to_record,
)
from fedthorn.core.scenario import TrainSettings
from fedthorn.core.seeds import derive
from fedthorn.core.weights import Layout, Slot
from fedthorn.strategies.exchange import Exchange
from fedthorn.strategies.gate import Gate, Refusal, read_count, read_figures
from fedthorn.strategies.judge import Judge, Outcome
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Rule
from fedthorn.strategies.sampling import FractionOfNodes

MergeMetrics = Callable[[list[RecordDict], str], MetricRecord]


class RuleStrategy(Strategy):
    """Any rule, behind the gate, in the place of Flower's `FedAvg`.

    Args:
        rule: What turns the clients' updates into one.
        model: The model whose `state_dict` the clients exchange. It is copied, never changed.
        reference: Clean `(input, label)` examples, for the rules that need them.
        loss: From outputs and labels to their mean loss on the reference set.
        train: How the clients train, by the keys of a scenario's `[train]`. The server's own
            step does the same. Left out, it uses those keys' defaults.
        seed: For sampling and the rule. Left out, it is random and so unknown to clients.
        attackers: The bad nodes of a round, whose replies are dropped. For controls.

    The other arguments are those of Flower's `FedAvg`. Left to its default, a clients' metric is
    merged by its median, which a minority of liars cannot move far.
    """

    def __init__(
        self,
        rule: Rule,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        loss: Loss = cross_entropy,
        train: Mapping[str, Any] | None = None,
        seed: int | None = None,
        attackers: Callable[[int], Iterable[int]] | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = COUNT,
        arrayrecord_key: str = ARRAYS,
        configrecord_key: str = CONFIG,
        train_metrics_aggr_fn: MergeMetrics | None = None,
        evaluate_metrics_aggr_fn: MergeMetrics | None = None,
    ) -> None:
        name = type(rule).__name__
        if rule.needs_attackers and attackers is None:
            raise InputError(f"{name} needs attackers=")
        self.rule = rule
        self.model = copy.deepcopy(model)
        self.train = None if train is None else TrainSettings.parse(train)
        self.reference = None
        if rule.needs_reference:
            if self.model is None or reference is None:
                raise InputError(f"{name} needs model= and reference=")
            device = choose_device((self.train or TrainSettings()).device)
            self.reference = Reference(Learner(self.model, loss, device), in_memory(reference))
        self.seed = secrets.randbits(63) if seed is None else seed
        self.attackers = attackers
        self.sample_train = FractionOfNodes(fraction_train, min_train_nodes, min_available_nodes)
        self.sample_evaluate = FractionOfNodes(
            fraction_evaluate, min_evaluate_nodes, min_available_nodes
        )
        self.count_key = weighted_by_key
        self.arrays_key = arrayrecord_key
        self.config_key = configrecord_key
        self.merge_train = train_metrics_aggr_fn or _medians
        self.merge_evaluate = evaluate_metrics_aggr_fn or _medians
        self.outcomes: list[Outcome] = []
        """What became of each client in the last round."""
        self._judge: Judge | None = None

    def summary(self) -> None:
        log.info("\t├──> Rule: %r", self.rule)
        log.info("\t└──> Sampling: %r", self.sample_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._global = from_record(arrays)
        if self._judge is None or server_round == 1:
            self._judge = self._new_judge()
        if self.rule.proximal_mu:
            config[PROXIMAL_MU] = self.rule.proximal_mu
        seed = derive(self.seed, "sample", server_round)
        nodes = self.sample_train(grid, seed) if self.rule.needs_clients else []
        return self._send(MessageType.TRAIN, server_round, arrays, config, grid, nodes)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._judge is not None, "configure_train comes first"
        layout = self._judge.gate.codec.layout
        inbox = self._exchange.receive(replies)
        attackers = set(self.attackers(server_round)) if self.attackers else ()
        seed = derive(self.seed, "rule", server_round)
        ruling = self._judge(layout.weights(self._global), inbox, self.train, seed, attackers)
        self.outcomes = ruling.outcomes
        ruling.log(server_round)

        tensors = self._global | layout.tensors(ruling.weights)
        tensors |= {alias: tensors[name] for alias, name in self._aliases.items()}
        accepted = [inbox.contents[o.id] for o in ruling.outcomes if o.reason is None]
        return to_record(tensors), self._merge(self.merge_train, accepted)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self.sample_evaluate(grid, derive(self.seed, "evaluate", server_round))
        return self._send(MessageType.EVALUATE, server_round, arrays, config, grid, nodes)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = []
        for node, content in self._exchange.receive(replies).contents.items():
            try:
                read_count(content, self.count_key)
                contents.append(content)
            except Refusal as refusal:
                log.info("Round %d: left out the figures of %d: %s", server_round, node, refusal)
        return self._merge(self.merge_evaluate, contents)

    def _new_judge(self) -> Judge:
        self._aliases: dict[str, str] = {}
        if self.model is None:
            layout = Layout.of_state(self._global)
        else:
            layout, held = Layout.of(self.model), self.model.state_dict(keep_vars=True)
            for name, slot in layout.slots.items():
                if name not in self._global or Slot.of(self._global[name]) != slot:
                    raise InputError(f"the arrays are not model's state_dict: {name} differs")
            self.model.load_state_dict(self._global, strict=False)  # for the frozen layers
            travelling = {id(held[name]): name for name in layout.slots}
            self._aliases = {
                alias: travelling[id(held[alias])]
                for alias in self._global.keys() & held.keys()
                if id(held[alias]) in travelling
            }
        reference = self.reference
        constants = reference.learner.constant_buffers(reference.examples) if reference else {}
        codec = Codec(layout, constants=constants)
        gate = Gate(codec, self.arrays_key, self.count_key, ignored=set(self._global))
        return Judge(gate, self.rule, self.reference)

    def _send(
        self,
        kind: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        nodes: list[int],
    ) -> list[Message]:
        config[ROUND] = server_round
        content = RecordDict({self.arrays_key: arrays, self.config_key: config})
        self._exchange = Exchange(grid, kind, server_round, [(node, content) for node in nodes])
        return self._exchange.messages

    def _merge(self, merge: MergeMetrics, contents: list[RecordDict]) -> MetricRecord | None:
        try:
            return merge(contents, self.count_key) if contents else None
        except Exception as error:  # a user's function, fed by clients
            log.warning("The clients' metrics could not be merged: %r", error)
            return None


def _medians(contents: list[RecordDict], count_key: str) -> MetricRecord:
    figures = [read_figures(content) for content in contents]
    names = sorted({name for one in figures for name in one} - {count_key})
    return MetricRecord({n: median(one[n] for one in figures if n in one) for n in names})
