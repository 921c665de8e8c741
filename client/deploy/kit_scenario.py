"""The scenario in a client's or an assistant's kit. It is data, and may name no code to import."""

from collections.abc import Iterator, Mapping

from fedthorn.core.config.catalog import (
    ATTACKS,
    METHODS,
    MODELS,
    STRATEGIES,
    Catalog,
    is_pretrained,
)
from fedthorn.core.config.keys import nest
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import stored_values
from fedthorn.core.errors import InputError
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.kit import Kit

FLAGS = {
    "model.name": "--model MODULE:FUNCTION",
    "model.assistant": "--assistant-model MODULE:FUNCTION",
    "train.loss": "--loss MODULE:FUNCTION",
    "train.method.name": "--method MODULE:NAME",
    "strategy.assistant_rule.name": "--rule MODULE:NAME",
    "attack.name": "--attack NAME, or pass --attack none",
}
"""How an operator names their own copy of the code that a key names."""


def read_scenario(kit: Kit, local: Mapping[str, object]) -> Scenario:
    """`local` holds the operator's own values by dotted key. Only those can name code."""
    path, weights = kit.folder / files.SCENARIO, kit.folder / files.WEIGHTS
    values = stored_values(path) | {"model.weights": str(weights) if weights.exists() else None}
    own = {key: value for key, value in local.items() if value is not None}
    if "attack.name" in own:  # it takes the place of all the kit's, and of another's parameters
        others = "attack.also." if own["attack.name"] == values.get("attack.name") else "attack."
        values = {key: value for key, value in values.items() if not key.startswith(others)}
    scenario = Scenario.parse(nest(values | own))

    if not scenario.federates:
        raise InputError(f"{path} names the control {scenario.strategy.name}, which no kit may do")
    if scenario.data.locations or scenario.data.sites or scenario.purify.unlabelled:
        raise InputError(f"{path} names data files, which only --data may do")
    for key, name in _foreign_code(scenario):
        if key not in own:
            flag = FLAGS.get("attack.name" if key.startswith("attack.") else key)
            cure = f"name your own copy with {flag}" if flag else "ask for a new kit"
            if flag and is_pretrained(name):
                cure = f"to fetch it, pass that name to {flag.split()[0]}, or name your own folder"
            raise InputError(f"the kit's {key} is {name}, which is not built in: {cure}")
    # A kit leaves out the server's files. Without a name it means own data, not the default set.
    return scenario if "data.name" in values else scenario.with_section("data", name=None)


def _foreign_code(scenario: Scenario) -> Iterator[tuple[str, str]]:
    """The keys that name anything but FedThorn's own code."""
    for key, name, catalog in _named_code(scenario):
        if not (isinstance(name, str) and catalog.is_built_in(name)):
            yield key, str(name)
    if scenario.train.has_own_loss:
        yield "train.loss", scenario.train.loss


def _named_code(scenario: Scenario) -> Iterator[tuple[str, object, Catalog]]:
    for key in ("name", "assistant", "teacher"):
        if (name := getattr(scenario.model, key)) is not None:
            yield f"model.{key}", name, MODELS
    if scenario.train.method:
        yield "train.method.name", scenario.train.method.name, METHODS
    yield "attack.name", scenario.attack.name, ATTACKS
    for label, group in scenario.attack.also.items():
        yield f"attack.also.{label}.name", group.name, ATTACKS
    yield "strategy.name", scenario.strategy.name, STRATEGIES
    for key in ("assistant_rule", "server_rule"):
        if (rule := scenario.strategy.parameters.get(key)) is not None:
            name = rule.get("name") if isinstance(rule, dict) else rule
            yield f"strategy.{key}.name", name, STRATEGIES
