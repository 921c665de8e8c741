"""A round as a Flower Strategy, for an app whose clients are plain Flower."""

import copy
import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any, TypedDict

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from fedthorn.core.config.sections import ServerSettings, TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.scratch import MemoryBudget
from fedthorn.core.seeds import derive
from fedthorn.core.tasks.base import Loss
from fedthorn.core.training.precision import HALVES, half_types, widen
from fedthorn.core.training.trial import constant_buffers
from fedthorn.core.training.weights import Layout, Slot
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import ARRAYS, CONFIG, COUNT, ROUND, from_record, to_record
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.strategies.app_model import Remainders, reference_for
from fedthorn.strategies.dispatch import Dispatch
from fedthorn.strategies.functional import make_rule
from fedthorn.strategies.gate import BadReply, Gate, read_count, read_figures
from fedthorn.strategies.optimizers import server_optimizer
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.round import Round
from fedthorn.strategies.rules.base import Rule
from fedthorn.strategies.sampling import FractionOfNodes
from fedthorn.strategies.state import State, section, with_prefix, without_sections

STATE_FORMAT = 2
HEADER = "fedthorn-strategy"
"""The entry of a saved state that holds its format, rule, seed and round, as JSON."""
REMAINDER = "remainder"

MergeMetrics = Callable[[list[RecordDict], str], MetricRecord]


class StrategyOptions(TypedDict, total=False):
    """The keyword arguments of `RuleStrategy`, which every built-in Strategy passes on."""

    loss: Loss
    train: Mapping[str, Any] | None
    server: Mapping[str, Any] | None
    seed: int | None
    attackers: Callable[[int], Iterable[int]] | None
    fraction_train: float
    fraction_evaluate: float
    min_train_nodes: int
    min_evaluate_nodes: int
    min_available_nodes: int
    weighted_by_key: str
    arrayrecord_key: str
    configrecord_key: str
    train_metrics_aggr_fn: MergeMetrics | None
    evaluate_metrics_aggr_fn: MergeMetrics | None


class RuleStrategy(Strategy):
    """Any rule, behind the gate, in the place of Flower's `FedAvg`.

    Args:
        rule: What turns the clients' updates into one: a `Rule`, such as
            `make_rule("nnm+median", f=2)`, or the name of one that needs no parameters.
        model: The model whose `state_dict` the clients exchange. It is copied, never changed.
        reference: Clean `(input, label)` examples, for the rules that need them.
        loss: From outputs and labels to their mean loss on the reference set. Left out, it is
            cross-entropy, binary if each output has its own label, on logits or on chances.
        train: How the clients train, by the keys of a scenario's `[train]`. The server trains on
            its reference set in the same way. Left out, it uses those keys' defaults.
        server: The server's optimiser, by the keys of a scenario's `[server]`, such as
            `{"optimizer": "adam", "lr": 0.01}`. Left out, the rule's update is added as it is.
        seed: The seed of sampling and of the rule. Left out, it is random, so no client knows it.
        attackers: From a round's number to the nodes whose replies are dropped. For controls.
        fraction_train: The share of the connected nodes that train in a round.
        fraction_evaluate: The share of the connected nodes that evaluate in a round.
        min_train_nodes: The fewest nodes that train in a round.
        min_evaluate_nodes: The fewest nodes that evaluate in a round.
        min_available_nodes: A round waits until this many nodes are connected.
        weighted_by_key: The metric in which a client gives its number of examples.
        arrayrecord_key: The name of the record that holds the model in a message.
        configrecord_key: The name of the record that holds the round's settings in a message.
        train_metrics_aggr_fn: Merges the accepted clients' metrics. Left out, each metric's median
            is taken, which a minority of liars cannot move far.
        evaluate_metrics_aggr_fn: Merges the metrics of an evaluation, with the same default.

    Attributes:
        outcomes: What became of each sampled client in the last round.
    """

    def __init__(
        self,
        rule: Rule | str,
        model: nn.Module | None = None,
        reference: Dataset[Any] | None = None,
        *,
        loss: Loss = cross_entropy,
        train: Mapping[str, Any] | None = None,
        server: Mapping[str, Any] | None = None,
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
        self.rule = make_rule(rule) if isinstance(rule, str) else rule
        name = type(self.rule).__name__
        if self.rule.needs_attackers and attackers is None:
            raise InputError(f"{name} needs attackers=")
        self.model = copy.deepcopy(model)
        if self.model is not None:
            widen(self.model)
        self.train = None if train is None else TrainSettings.parse(train)
        if self.train and self.train.method:
            raise InputError("train.method needs FedThorn's own clients; leave it out of train=")
        self.server = ServerSettings.parse(server or {})
        self.reference = None
        if self.rule.needs_reference:
            if self.model is None or reference is None:
                raise InputError(f"{name} needs model= and reference=")
            settings = self.train or TrainSettings()
            self.reference = reference_for(self.model, reference, loss, settings)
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
        self._round: Round | None = None
        self._restored: State = {}
        self._rounds_done = self._offset = 0

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the rule's and the optimiser's state, the seed, and the number of rounds done.

        It is all tensors, so safetensors or an `ArrayRecord` can hold it. It lacks the model.
        """
        state = self._restored
        if self._round:
            state = self._round.state_dict() | with_prefix(REMAINDER, self._remainders.state)
        header = {"format": STATE_FORMAT, "rule": self._kind}
        text = json.dumps(header | {"seed": int(self.seed), "rounds": self._rounds_done})
        copies = {name: tensor.to(CPU, copy=True).contiguous() for name, tensor in state.items()}
        return copies | {HEADER: torch.tensor(list(text.encode()), dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Makes the next round, or the next `start`, go on from where that state was taken."""
        if HEADER not in state:
            raise InputError("that is not the state_dict of a FedThorn Strategy")
        header = json.loads(bytes(state[HEADER].tolist()))
        if header["format"] > STATE_FORMAT:
            raise InputError(f"that state has format {header['format']}, from a newer FedThorn")
        if header["rule"] != self._kind:
            raise InputError(f"that is the state of {header['rule']}, not of {self._kind}")
        self.seed, self._rounds_done, self._round = header["seed"], header["rounds"], None
        self._restored = {
            name: tensor.to(CPU, copy=True) for name, tensor in state.items() if name != HEADER
        }

    def summary(self) -> None:
        log.info("\t├──> Rule: %r", self.rule)
        log.info("\t└──> Sampling: %r", self.sample_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._global = from_record(arrays)
        if self._round is not None and server_round == 1:  # started again, from scratch
            self._round, self._restored, self._rounds_done = None, {}, 0
        if self._round is None:
            self._round = self._new_round()
            self._round.load_state_dict(without_sections([REMAINDER], self._restored))
            self._remainders.state = section(REMAINDER, self._restored)
            # Flower's loop always counts from 1, and a restored run goes on counting.
            self._offset = max(0, self._rounds_done + 1 - server_round)
        config.update(self.rule.client_config)
        number = server_round + self._offset
        seed = derive(self.seed, "sample", number)
        nodes = self.sample_train(grid, seed) if self.rule.needs_clients else []
        return self._address(MessageType.TRAIN, number, arrays, config, grid, nodes)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._round is not None, "configure_train comes first"
        number, layout = server_round + self._offset, self._round.gate.codec.layout
        attackers = set(self.attackers(number)) if self.attackers else ()
        seed = derive(self.seed, "rule", number)
        plan = RoundPlan(number, seed, self.train, attackers, may_go_back=True)
        inbox = self._dispatch.collect(replies)
        result = self._round.aggregate(layout.weights(self._global), inbox, plan)
        self.outcomes, self._rounds_done = result.outcomes, number

        tensors = self._global | layout.tensors(result.weights)
        rounded = self._remainders.rounded(layout.unflatten(result.weights.vector))
        tensors |= {name: one.to(tensors[name].dtype) for name, one in rounded.items()}
        tensors |= {alias: tensors[name] for alias, name in self._aliases.items()}
        accepted = [inbox.contents[one.id] for one in result.outcomes if one.reason is None]
        return to_record(tensors), self._merge(self.merge_train, accepted)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        number = server_round + self._offset
        nodes = self.sample_evaluate(grid, derive(self.seed, "evaluate", number))
        return self._address(MessageType.EVALUATE, number, arrays, config, grid, nodes)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = []
        for node, content in self._dispatch.collect(replies).contents.items():
            try:
                read_count(content, self.count_key)
                contents.append(content)
            except BadReply as reason:
                log.info("Round %d: left out the figures of %d: %s", server_round, node, reason)
        return self._merge(self.merge_evaluate, contents)

    @property
    def _kind(self) -> str:
        return f"{type(self.rule).__name__} with {self.server.optimizer}"

    def _new_round(self) -> Round:
        """Makes the round from the first arrays. Without a model, only they show the layout."""
        self._aliases: dict[str, str] = {}
        types = {name: tensor.dtype for name, tensor in self._global.items()}
        if self.model is None:
            layout = Layout.of_state(self._global)
        else:
            layout, held = self._layout_of(self.model), self.model.state_dict(keep_vars=True)
            types |= half_types(self.model)  # bfloat16 can only travel as float32
            self.model.load_state_dict(self._global, strict=False)  # for the frozen layers
            travelling = {id(held[name]): name for name in layout.slots}
            self._aliases = {
                alias: travelling[id(held[alias])]
                for alias in self._global.keys() & held.keys()
                if id(held[alias]) in travelling
            }
        self._remainders = Remainders(
            {n: types[n] for n in layout.parameters if types[n] in HALVES}
        )
        reference = self.reference
        constants = constant_buffers(reference.learner, reference.examples) if reference else {}
        codec = Codec(layout, constants=constants)
        gate = Gate(codec, self.arrays_key, self.count_key, ignored=set(self._global))
        optimizer, budget = server_optimizer(self.server), MemoryBudget(self.server.memory_gb)
        device = reference.learner.device if reference else CPU
        return Round(gate, self.rule, reference, optimizer, budget, device)

    def _layout_of(self, model: nn.Module) -> Layout:
        """In the arrays' types. Half precision may stand for float32, which the server works in."""

        def as_sent(name: str, slot: Slot) -> Slot:
            sent = Slot.of(self._global[name]) if name in self._global else None
            halved = Slot(slot.shape, torch.float16) if slot.dtype == torch.float32 else slot
            if sent is None or sent not in (slot, halved):
                raise InputError(f"the arrays are not model's state_dict: {name} differs")
            return sent

        own = Layout.of(model)
        groups = own.parameters, own.buffers
        return Layout(*({name: as_sent(name, one[name]) for name in one} for one in groups))

    def _address(
        self,
        kind: str,
        number: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        nodes: list[int],
    ) -> list[Message]:
        config[ROUND] = number
        content = RecordDict({self.arrays_key: arrays, self.config_key: config})
        self._dispatch = Dispatch(grid, kind, number, dict.fromkeys(nodes, content))
        return self._dispatch.messages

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
