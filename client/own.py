"""The site of a deployed client, from its operator's own files and flags."""

from collections.abc import Callable, Container

from fedthorn.client.attacks import Attack
from fedthorn.client.site import Site, planned_conduct
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.splits import load_site
from fedthorn.core.learner import Learner
from fedthorn.core.models import build_model
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario


def own_site(
    scenario: Scenario, schema: Schema, client: int, *, data: str | None, drill: bool
) -> Site:
    """Load and check everything, before joining."""
    prepare_process(scenario.train.threads)
    examples = load_site(scenario, schema, client, data)
    network = build_model(scenario.model.name, schema, scenario.seed, scenario.model.weights)
    learner = Learner.of(network, schema, scenario.train)
    if len(examples):
        learner.check(examples)
    conduct = own_conduct(scenario, scenario.attackers, client, drill)
    drill = drill and scenario.attack.name != "none"
    return Site(client, scenario, learner, examples, conduct, drill=drill)


def own_conduct(
    scenario: Scenario, attackers: Callable[[int], Container[int]], party: int, drill: bool
) -> Callable[[int], Attack]:
    """The operator's drill, in every round, or else the kit's, in the rounds that it plans."""
    attack: Attack = scenario.attack.build()
    return (lambda _: attack) if drill else planned_conduct(attackers, party, attack)
