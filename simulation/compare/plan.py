"""From axes to the scenario of each cell, all checked before anything runs."""

import hashlib
import inspect
import itertools
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle

from fedthorn.client.attacks import Attack
from fedthorn.core.config.catalog import ATTACKS, STRATEGIES, is_pretrained
from fedthorn.core.config.keys import code_files, code_names
from fedthorn.core.config.limits import MAX_RUNS
from fedthorn.core.config.objects import cached_for_call, find_object, is_object
from fedthorn.core.config.overrides import parameters_of_objects, takes
from fedthorn.core.config.scenario import ALONE, POOLED, Scenario, share_of
from fedthorn.core.config.sections import AttackSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.config.track import TrackSettings
from fedthorn.core.config.validation import SECTIONS, parse_scenario
from fedthorn.core.data.earlier import start_files
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import Draft, from_flat
from fedthorn.server.comparison import RULE, Cell

CONTROLS = ["oracle", "server-only"]


@dataclass(frozen=True)
class Planned:
    cell: Cell
    scenario: Scenario
    asked: bool = True
    """False for a control that was added to what the user asked for."""


def plan_comparison(draft: Draft) -> list[Planned]:
    _state_of.cache_clear()
    base, axes = dict(draft.values), dict(draft.axes)
    for key in (key for key, values in axes.items() if not values):
        raise InputError(f"vary takes lists, as in seed = [0, 1]; {key} has none")
    for key in (key for key in axes if key.startswith("track.")):
        raise InputError(f"{key} is the same for all runs of a comparison; give it with --set")
    if not axes and "data.sites" not in base:
        raise InputError("name what to compare, as in --vary strategy.name=tofi,krum")
    rules = axes.pop(RULE, [base.get(RULE, Scenario().strategy.name)])
    controls = [*CONTROLS, *[POOLED, ALONE] * ("data.sites" in base)]
    axes = {RULE: [*rules, *(name for name in controls if name not in rules)], **axes}
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"that makes {count:,} runs, and a comparison holds {MAX_RUNS:,}")

    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    # A parameter is for the rules or attacks that take it. One that none takes is a mistake.
    wanted = {key for cell in cells for key in base | cell if _applies(key, base | cell)}
    attacked = any((base | cell).get("attack.name", "none") != "none" for cell in cells)
    fractions = [one for one in axes.get("attack.fraction", []) if isinstance(one, int | float)]
    planned: dict[str, Planned] = {}
    problems: dict[tuple[str, str], None] = {}
    for cell in cells:
        given = parameters_of_objects(base | cell) | base | parameters_of_objects(cell) | cell
        flat = {k: v for k, v in given.items() if k not in wanted or _applies(k, given)}
        try:
            scenario, note = _with_fitting_f(flat, attacked, max(fractions, default=0))
        except Problems as error:
            problems |= dict.fromkeys(error.problems)
            continue
        # A comparison's results hold an object's name, and not the object.
        shown = {key: str(value) if is_object(value) else value for key, value in cell.items()}
        values = {key: shown[key] if key in flat else None for key in cell}
        named, scenario = _shared_by_controls(values, scenario)
        cell_of_grid = Cell(values=values, folder=_folder_name(named, scenario), note=note)
        planned[repr(values)] = Planned(cell_of_grid, scenario, asked=cell[RULE] in rules)
    if problems:
        raise Problems(*problems)
    return list(planned.values())


def _applies(key: str, flat: Mapping[str, Any]) -> bool:
    section = key.partition(".")[0]
    if section not in ("strategy", "attack"):
        return True
    name = flat.get(f"{section}.name", SECTIONS[section].model_fields["name"].default)
    return takes(STRATEGIES if section == "strategy" else ATTACKS, name, key)


def _with_fitting_f(
    flat: dict[str, Any], attacked: bool, largest_fraction: float
) -> tuple[Scenario, str | None]:
    """A rule keeps its `f` where nobody attacks, and gets the most that it admits."""
    if not _applies("strategy.f", flat):
        return from_flat(flat), None
    asked = flat.get("strategy.f")
    if asked is None and attacked:
        plain = from_flat({k: v for k, v in flat.items() if not k.startswith("strategy.")})
        asked = share_of(
            plain.attack.total_fraction or largest_fraction, plain.federation.per_round
        )
    if not isinstance(asked, int) or asked < 0:
        return from_flat(flat), None
    least = from_flat(flat | {"strategy.f": 0})
    for f in range(min(asked, least.federation.per_round), 0, -1):
        with suppress(Problems):
            scenario = from_flat(flat | {"strategy.f": f})
            break
    else:
        f, scenario = 0, least
    return scenario, None if f == asked else f"f is {f}, the most that it admits, and not {asked}"


def _shared_by_controls(
    values: dict[str, Any], scenario: Scenario
) -> tuple[dict[str, Any], Scenario]:
    """A control uses nothing that attackers send, so one run of it serves several attacks."""
    attack, rule = scenario.attack, scenario.strategy.name
    measured = any(type(one.build()).measure is not Attack.measure for one in attack.groups)
    if (rule not in CONTROLS and scenario.federates) or measured or attack.also:
        return values, scenario
    if rule != "oracle":
        attack = AttackSettings()
    elif attack.name != "none":  # the same clients are left out, by an attack that costs nothing
        shared = attack.model_dump(include=set(AttackSettings.model_fields))
        attack = AttackSettings.parse(shared | {"name": "gaussian"})
    named = {key: value for key, value in values.items() if not key.startswith("attack.")}
    left_to_the_run = {"train": {"threads"} - scenario.train.model_fields_set}
    whole = scenario.model_dump(exclude_none=True, exclude=left_to_the_run)
    return named, parse_scenario(whole | {"attack": attack.model_dump()})


def states_of_files(scenario: Scenario) -> Iterator[str]:
    """The sizes and times of the user's files, so that a run is made anew once they change."""
    places = [*scenario.data.locations.values(), *map(str, start_files(scenario.model))]
    places += find_sites(scenario.data.sites).values() if scenario.data.sites else []
    if is_pretrained(scenario.model.name):  # it may lie in a folder
        places.append(scenario.model.name.partition(":")[2])
    for path in sorted({*map(Path, places), *code_files(scenario)}):
        yield _state_of(path)
    yield from map(_fingerprint, sorted(filter(is_object, code_names(scenario))))


@cached_for_call
def _fingerprint(name: str) -> str:
    """It changes when the object does, and when that is defined anew."""
    value, source = find_object(name), ""
    with suppress(TypeError, OSError):  # what can be imported is pickled by its name alone
        source = inspect.getsource(
            value if inspect.isroutine(value) or isinstance(value, type) else type(value)
        )
    try:
        return hashlib.sha256(cloudpickle.dumps(value) + source.encode()).hexdigest()
    except Exception:  # nothing shows that it is the same, so its runs are made anew
        return secrets.token_hex()


@cache
def _state_of(path: Path) -> str:
    files = sorted(path.rglob("*")) if os.path.isdir(path) else [path]  # noqa: PTH112 (it never raises)
    found = [(file.name, file.stat()) for file in filter(os.path.isfile, files)]
    return repr([(name, status.st_size, status.st_mtime_ns) for name, status in found])


def _folder_name(values: Mapping[str, Any], scenario: Scenario) -> str:
    """The same experiment gets the same folder, also when it is only made longer."""
    scenario = scenario.model_copy(update={"observers": [], "track": TrackSettings()})
    topology = topology_of(scenario)
    if topology.can_be_extended and "rounds" not in values:
        scenario = scenario.model_copy(update={"rounds": 1})
    # FedTA chooses the student itself if none is named.
    chosen = topology.with_models(images=True, masks=False).model.name != scenario.model.name
    identity = [dump_scenario(scenario), *["chosen"] * chosen, *states_of_files(scenario)]
    if scenario.data.name is None:  # runs that cut the data in another way are no comparison
        identity.append(str(Schema.model_fields["format"].default))
    digest = hashlib.sha256("".join(identity).encode()).hexdigest()[:8]
    words = "_".join(str(value)[-24:] for value in values.values() if value is not None)
    return f"runs/{re.sub(r'[^A-Za-z0-9_+.-]', '-', words)[:100]}_{digest}"
