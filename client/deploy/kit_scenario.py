"""The scenario in a client's or an assistant's kit. It is data, and may name no code to import."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedthorn.core.config.catalog import (
    ATTACKS,
    METHODS,
    MODELS,
    STRATEGIES,
    Catalog,
    is_pretrained,
)
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.toml_text import read_toml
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
    values = read_toml(path)
    own = {key: value for key, value in local.items() if value is not None}
    for key, value in (own | {"model.weights": str(weights) if weights.exists() else None}).items():
        _put(values, key, value)
    if "attack.name" in own:
        values["attack"].pop("also", None)
    scenario = Scenario.parse(values)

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
    named = "name" in scenario.data.model_fields_set
    return scenario if named else scenario.with_section("data", name=None)


def _put(values: dict[str, Any], key: str, value: object) -> None:
    *sections, leaf = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    if key == "attack.name" and values.get(leaf) != value:
        values.clear()  # the parameters are another attack's
    values[leaf] = value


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
