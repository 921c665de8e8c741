"""What a run is about to do, in a few lines."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedthorn.core.config.catalog import short_name
from fedthorn.core.config.scenario import Scenario, share_of
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.topology import topology_of
from fedthorn.core.text import list_names

if TYPE_CHECKING:
    from fedthorn.core.data.splits import Splits

Description = dict[str, str]
"""A line for each topic."""


def describe(scenario: Scenario, splits: Splits | None = None, *, simulated: bool) -> Description:
    from fedthorn.core.training.devices import choose_device

    federation, server = scenario.federation, scenario.server
    steps_on = (server.optimizer, server.lr) != ("sgd", 1)
    lines = {
        "Data": _data(scenario, splits, simulated),
        "Clients": f"{federation.clients:,}; {federation.per_round:,} in each of "
        f"{scenario.rounds:,} rounds",
        "Partition": _partition(scenario, simulated),
        "Model": _model(scenario),
        **_start(scenario, splits),
        "Rule": _rule(scenario) + f", then {server.optimizer} at {server.lr:g}" * steps_on,
        "Attack": _attack(scenario),
        **({"Personal": _personal(scenario)} if scenario.has_personal_models else {}),
        **({"Privacy": _privacy(scenario, simulated)} if scenario.privacy.epsilon else {}),
        **({"Secure": _secure(scenario)} if scenario.secure.enabled else {}),
        **({"Trackers": ", ".join(scenario.track.to)} if scenario.track.to else {}),
        "Device": str(choose_device(scenario.train.device)),
    }
    return topology_of(scenario).described(lines)


def _data(scenario: Scenario, splits: Splits | None, simulated: bool) -> str:
    data = scenario.data
    files = [*(find_sites(data.sites).values() if data.sites else []), *data.locations.values()]
    name = data.name or list_names([Path(file).name for file in files])
    if splits is None:
        return name
    sets = {"training": splits.train} if simulated else {}
    sets |= {one: getattr(splits, one) for one in ("test", "reference", "validation", "public")}
    sizes = ", ".join(f"{len(examples):,} {use}" for use, examples in sets.items() if len(examples))
    groups = f", grouped by {by}" if (by := splits.group or data.group_pattern) else ""
    return f"{name}: {sizes} examples{groups}; {splits.schema.task}"


def _partition(scenario: Scenario, simulated: bool) -> str:
    data = scenario.data
    if not simulated and data.name is None:
        return "each site's own data"
    if data.sites is not None:
        return "a client for each site"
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
    part = f", with LoRA of rank {model.lora}" if model.lora else ""
    return short_name(model.name) + part + ", its head alone" * (model.train == "head")


def _start(scenario: Scenario, splits: Splits | None) -> Description:
    if not (splits and splits.earlier):
        run = scenario.model.from_run
        return {"Start": f"the model of {Path(run).name}"} if run else {}
    from fedthorn.core.data.matching import Match

    news = "; ".join(Match.of(splits.earlier.schema, splits.schema).news())
    return {"Start": f"the model of {splits.earlier.origin.run}" + f", adding {news}" * bool(news)}


def _personal(scenario: Scenario) -> str:
    local, steps, parts = scenario.model.local, scenario.train.personalise, []
    if local:
        parts.append(f"keeps {local if isinstance(local, str) else ', '.join(local)} to itself")
    if steps:
        judge = f"judged on {scenario.held_out_share:.0%} of its data"
        parts.append(f"tunes the final model for {steps:,} steps, {judge}")
    return f"each site {', and '.join(parts)}"


def _rule(scenario: Scenario) -> str:
    name, parameters = short_name(scenario.strategy.name), scenario.strategy.parameters
    return f"{name} with f = {parameters['f']}" if "f" in parameters else name


def _privacy(scenario: Scenario, simulated: bool) -> str:
    if not scenario.private:
        return "none, in this control"
    budget = (
        f"epsilon {scenario.privacy.epsilon:g} and delta {scenario.privacy.delta:g} at each site"
    )
    return budget + "; only a rehearsal, since the noise follows from the seed" * simulated


def _secure(scenario: Scenario) -> str:
    secure = scenario.secure
    limits = f"at least {secure.min_clients} clients in a sum, none over {secure.largest_share:.0%}"
    return f"updates are {'masked' if scenario.hides_updates else 'not masked'}; {limits}"


def learnt(secure: Mapping[str, Any], rounds: int) -> str:
    """From that part of a summary."""
    most = max(secure["numbers_learnt"].values(), default=0)
    sums = f"a sum in {secure['sums']:,} of {rounds:,} rounds"
    numbers = f"up to {most:,} numbers" if most else "no measurement"
    return f"the server learnt {sums}, and {numbers} of each site"


def _attack(scenario: Scenario) -> str:
    if not scenario.federates:
        return "none"
    lines = []
    for group in scenario.attack.groups:
        count = share_of(group.fraction, scenario.federation.clients)
        start = f", from round {group.start_round}" * (group.start_round > 1)
        lines.append(f"{short_name(group.name)}, by {count:,} of the clients{start}")
    return "; ".join(lines) or "none"
