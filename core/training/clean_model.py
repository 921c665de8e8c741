"""A model that no attacker has touched, trained briefly in one place."""

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.seeds import derive
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model

MOST_STEPS = 500


def clean_model(scenario: Scenario, examples: Examples, purpose: str) -> Learner:
    """The scenario's model, after as many steps as the whole run takes, up to `MOST_STEPS`."""
    schema, train, seed = examples.schema, scenario.train, derive(scenario.seed, purpose)
    learner = Learner.of(build_model(scenario.model, schema, scenario.seed), schema, train)
    steps = min(MOST_STEPS, scenario.rounds * scenario.federation.per_round * train.steps)
    train = train.model_copy(update={"steps": steps, "epochs": None})
    learner.train(learner.read(), learner.batches(examples, train, seed), train, seed)
    learner.start_scoring()
    return learner
