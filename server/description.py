"""What a run is about to do, in a few lines."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fedthorn.core.scenario import Scenario, share_of

if TYPE_CHECKING:
    from fedthorn.core.data.splits import Splits

Description = dict[str, str]
"""A line for each topic."""


def describe(scenario: Scenario, splits: Splits | None = None, *, simulated: bool) -> Description:
    from fedthorn.core.learner import choose_device

    federation = scenario.federation
    tiers = f", under {federation.assistants} assistants" if scenario.two_tiers else ""
    return {
        "Data": _data(scenario, splits, simulated),
        "Clients": f"{federation.clients:,}{tiers}; {federation.per_round:,} in each of "
        f"{scenario.rounds:,} rounds",
        "Partition": _partition(scenario, simulated),
        "Model": _model(scenario),
        "Rule": _rule(scenario),
        "Attack": _attack(scenario),
        "Device": str(choose_device(scenario.train.device)),
    }


def _data(scenario: Scenario, splits: Splits | None, simulated: bool) -> str:
    name = scenario.data.name or ", ".join(map(_short, scenario.data.locations.values()))
    if splits is None:
        return name
    sets = {"training": splits.train} if simulated else {}
    sets |= {one: getattr(splits, one) for one in ("test", "reference", "validation", "public")}
    sizes = ", ".join(f"{len(examples):,} {use}" for use, examples in sets.items() if len(examples))
    classes = splits.schema.classes
    return f"{name}: {sizes} examples; {f'{len(classes)} classes' if classes else 'regression'}"


def _partition(scenario: Scenario, simulated: bool) -> str:
    data = scenario.data
    if not simulated and data.name is None:
        return "each site's own data"
    if data.split_by is not None:
        return f"a client for each value of {data.split_by}"
    details = {
        "sorted": " by label",
        "dirichlet": f", alpha {data.alpha:g}",
        "shards": f", {data.labels_per_client} classes to a client",
    }
    return data.partition + details.get(data.partition, "")


def _model(scenario: Scenario) -> str:
    model = scenario.model
    if not scenario.two_tiers:
        return _short(model.name)
    if model.assistant is None or model.teacher is None:
        return "three sizes, to suit the data"
    tiers = {"student": model.name, "assistant": model.assistant, "teacher": model.teacher}
    return ", ".join(f"{tier} {_short(name)}" for tier, name in tiers.items())


def _rule(scenario: Scenario) -> str:
    name, parameters = _short(scenario.strategy.name), scenario.strategy.parameters
    if scenario.two_tiers:
        low, high = (_short(parameters[f"{tier}_rule"]["name"]) for tier in ("assistant", "server"))
        return f"{name}, with {low} at the assistants and {high} at the server"
    return f"{name} with f = {parameters['f']}" if "f" in parameters else name


def _attack(scenario: Scenario) -> str:
    attack = scenario.attack
    if attack.name == "none":
        return "none"
    count = share_of(attack.fraction, scenario.federation.clients)
    assistants = f" and {attack.assistants} of the assistants" * bool(attack.assistants)
    start = f", from round {attack.start_round}" * (attack.start_round > 1)
    return f"{_short(attack.name)}, by {count:,} of the clients{assistants}{start}"


def _short(name: str) -> str:
    """Without the folder of a file that it names."""
    steps, slash, path = name.partition("/")
    return steps + Path(path).name if slash else name
