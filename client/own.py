"""The site of a deployed client, from its operator's own files and flags."""

from collections.abc import Callable, Container

from fedthorn.client.attacks import Attack
from fedthorn.client.site import Site, planned_conduct
from fedthorn.core.catalog import ATTACKS, MODELS
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.splits import load_site
from fedthorn.core.errors import InputError
from fedthorn.core.learner import Learner
from fedthorn.core.models import build_model
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario


def own_site(
    scenario: Scenario,
    schema: Schema,
    client: int,
    *,
    data: str | None = None,
    model: str | None = None,
    attack: str | None = None,
) -> Site:
    """Load and check everything, before joining. Only `model` and `attack` can name code."""
    prepare_process(scenario.train.threads)
    if model is None and scenario.model.name not in MODELS.built_in:
        raise InputError(
            "this federation trains a model of its own: name your copy of it with "
            "--model MODULE:FUNCTION"
        )
    examples = load_site(scenario, schema, client, data)
    network = build_model(
        model or scenario.model.name, schema, scenario.seed, scenario.model.weights
    )
    learner = Learner.of(network, schema, scenario.train)
    if len(examples):
        learner.check(examples)
    conduct = own_conduct(scenario, scenario.attackers, client, attack)
    return Site(client, scenario, learner, examples, conduct)


def own_conduct(
    scenario: Scenario, attackers: Callable[[int], Container[int]], party: int, attack: str | None
) -> Callable[[int], Attack]:
    """The operator's drill, or else the kit's."""
    if attack is not None:
        planned = attack == scenario.attack.name
        drill: Attack = scenario.attack.build() if planned else ATTACKS.load(attack).parse({})
        return lambda _: drill
    if scenario.attack.name not in ATTACKS.built_in:
        raise InputError(
            f"the kit names the attack {scenario.attack.name}, which is not built in: "
            "name it with --attack, or pass --attack none"
        )
    return planned_conduct(attackers, party, scenario.attack.build())
