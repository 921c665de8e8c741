"""On a GPU, a worker trains its clients together, if a trial shows that to be faster."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from flwr.app import Message
from torch import Tensor

from fedthorn.client.attacks import Attack
from fedthorn.client.site import Site, codec_for, read_weights
from fedthorn.client.training import Training
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.schema import Schema
from fedthorn.core.log import log
from fedthorn.core.training.cohort import train_together
from fedthorn.core.training.weights import Layout, Weights
from fedthorn.core.wire.messages import ARRAYS, Orders

MOST_PARAMETERS = 2_000_000
"""A larger model keeps a card busy by itself."""


def could_train_together(scenario: Scenario, schema: Schema, layout: Layout) -> bool:
    train = scenario.train
    apart = train.epochs or train.keep_state or scenario.private or scenario.two_tiers
    small = layout.size <= MOST_PARAMETERS and not layout.buffers and bool(schema.shape)
    return small and not apart and not train.deterministic  # a trial can end either way


@dataclass(frozen=True)
class Trained(Training):
    """Its work was done ahead, with that of others."""

    weights: Weights

    def __call__(self, *_: object) -> Weights:
        return self.weights


@dataclass
class Together:
    pays: bool | None = None
    """Whether it is faster than training in turn, once that is known."""

    def __call__(self, message: Message, sites: Sequence[Site]) -> list[Site]:
        """Those of the sites that it has trained, as that message orders."""
        orders = Orders.read(message)
        sites = [site for site in sites if _trains_plainly(site, orders.server_round)]
        if len(sites) < 2 or self.pays is False:
            return []
        learner = sites[0].learner
        start = read_weights(message, ARRAYS, codec_for(learner, message, ARRAYS))
        train = partial(_jointly, start.to(learner.device), orders)
        try:
            if self.pays is None:
                in_turn = partial(_in_turn, start.to(learner.device), orders, sites)
                self.pays = _seconds(partial(train, sites)) < _seconds(in_turn)
            vectors = train(sites).cpu() if self.pays else ()
        except Exception as error:  # in turn, each client answers for its own error
            log.info("The clients train in turn, since they cannot together: %s", error)
            self.pays, vectors = False, ()
        pairs = zip(sites, vectors, strict=False)
        return [replace(site, training=Trained(Weights(vector))) for site, vector in pairs]


def _trains_plainly(site: Site, server_round: int) -> bool:
    attack, (examples, _) = site.conduct(site.client, server_round), site.work(server_round)
    return attack.trains and type(attack).poison is Attack.poison and len(examples) > 0


def _jointly(start: Weights, orders: Orders, sites: Sequence[Site]) -> Tensor:
    learner, works = sites[0].learner, (site.work(orders.server_round) for site in sites)
    batches = [learner.batches(examples, orders.train, seed) for examples, seed in works]
    return train_together(learner, start, batches, orders.train, orders.proximal_mu)


def _in_turn(start: Weights, orders: Orders, sites: Sequence[Site]) -> Tensor:
    for site in sites:
        examples, seed = site.work(orders.server_round)
        batches = site.learner.batches(examples, orders.train, seed)
        trained = site.learner.train(start, batches, orders.train, seed)
    return trained.vector


def _seconds(work: Callable[[], Tensor]) -> float:
    """Of a second run, since the first loads the kernels. Reading a value waits for the card."""
    work().sum().item()
    started = time.perf_counter()
    work().sum().item()
    return time.perf_counter() - started
