"""Reading a scenario from TOML and `--set` pairs, checking all of it, and writing it back."""

import inspect
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from fedthorn.core.config.catalog import (
    ATTACKS,
    MODELS,
    STRATEGIES,
    Catalog,
    anchor,
    is_pretrained,
    names_code,
    split_chain,
)
from fedthorn.core.config.extras import missing_packages
from fedthorn.core.config.limits import MAX_ALONE, MAX_MAGNITUDE, MAX_NESTING
from fedthorn.core.config.objects import PARAMETERS, is_object
from fedthorn.core.config.scenario import (
    ALONE,
    TWO_TIERS,
    Choice,
    FederationSettings,
    Scenario,
    ServerSettings,
)
from fedthorn.core.config.settings import Problems, Settings
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.toml_text import parse_toml, read_toml
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.text import is_utf8

SECTIONS: dict[str, type[Settings]] = {
    name: type(field.default)
    for name, field in Scenario.model_fields.items()
    if isinstance(field.default, Settings)
}
AnyChoice = TypeVar("AnyChoice", bound=Choice)
MAX_PATH = 4096
VARY = "vary"
"""The section that holds a comparison's axes. A single run passes over it."""
DATA_KEYS = {"data.path", "data.test", "data.reference", "data.validation", "data.public"}
SITES = "data.sites"
PATH_KEYS = {"data.dir", SITES, "model.weights", *DATA_KEYS}
TEXT_KEYS = {"data.label", "data.text", "data.positive", "data.split_by", *PATH_KEYS}
WHOLE_KEYS = {"data.categories", "train.class_weights"}
"""Tables whose own keys are names of columns or classes, which may hold dots."""
CODE_KEYS = {"model.name", "model.assistant", "model.teacher", "strategy.name", "attack.name"}
CODE_KEYS |= {"train.loss"} | {
    f"strategy.{tier}_rule{end}" for tier in ("server", "assistant") for end in ("", ".name")
}
REPLACES = {
    "data.path": {"data.name", SITES},
    SITES: {"data.name", "data.path", "data.split_by", "federation.clients"},
}
"""Given on the command line, a key drops these from the file."""
QUORUM = [("quorum", "per_round")]
TIER_COUNTS = [
    ("assistants", "clients"),
    ("assistants_per_round", "assistants"),
    ("assistants_per_round", "per_round"),
]
"""In each pair of keys of `[federation]`, the first is at most the second."""


def load_scenario(
    path: Path | None = None, overrides: Iterable[str] = (), *, simulated: bool = True
) -> Scenario:
    """Paths in the file are relative to the file, and those in `overrides` to where we stand."""
    values = {} if path is None else read_scenario_values(path)
    return from_flat(combine(values, parse_overrides(overrides)), simulated=simulated)


def read_scenario_values(path: Path) -> dict[str, Any]:
    values = {key: value for key, value in read_toml(path).items() if key != VARY}
    return anchored(flatten(values), path.parent)


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    return anchored(flatten(dict(map(_parse_override, pairs))), Path())


def parse_axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    if not (key and listed.strip(", ")):
        raise InputError(f"--vary takes KEY=A,B,C, such as seed=0,1,2, not {text!r}")
    values = [one for one in listed.split(",") if one.strip()]
    return key, [parse_overrides([f"{key}={one}"]).get(key, one) for one in values]


def combine(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Naming another rule or attack drops the file's parameters that the new one does not take."""
    kept = dict(values)
    for key, replaced in REPLACES.items():
        if key in changes:
            kept = {one: value for one, value in kept.items() if one not in replaced}
    if "server.optimizer" in changes:  # a saved scenario holds the old one's defaults
        with suppress(Problems):
            old = ServerSettings.parse({"optimizer": values.get("server.optimizer", "sgd")})
            defaults = flatten({"server": old.model_dump()})
            kept = {key: one for key, one in kept.items() if defaults.get(key, ...) != one}
        if changes["server.optimizer"] == "sgd":
            kept.pop("server.momentum", None)
    for section, catalog in [("strategy", STRATEGIES), ("attack", ATTACKS)]:
        name = changes.get(f"{section}.name")
        if name not in (None, values.get(f"{section}.name")):
            own = [key for key in kept if key.startswith(f"{section}.")]
            kept = {k: v for k, v in kept.items() if k not in own or takes(catalog, name, k)}
    return _with_fitting_counts(kept, changes)


def _with_fitting_counts(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A saved count that only followed from another follows it again, once it no longer fits."""
    combined, prefix = {**values, **changes}, "federation."
    saved = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    counts = [("per_round", "clients"), *QUORUM]
    counts += TIER_COUNTS if combined.get("strategy.name") == TWO_TIERS else []
    for part, whole in counts:
        with suppress(Problems, KeyError, TypeError):  # a bad value is complained of later
            derived = FederationSettings.parse({k: v for k, v in saved.items() if k != part})
            followed = saved[part] == getattr(derived, part) and prefix + part not in changes
            if followed and saved[part] > combined[prefix + whole]:
                combined[prefix + part] = combined[prefix + whole]
    return combined


def parameters_of_objects(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the rules and attacks bring along which were given as instances."""
    return {
        f"{key.removesuffix('.name')}.{parameter}": value
        for key, name in flat.items()
        if is_object(name)
        for parameter, value in PARAMETERS.get(name, {}).items()
    }


def takes(catalog: Catalog, name: object, key: str) -> bool:
    """Whether a key of its section is one that the named rule or attack can be given."""
    section, field, *_ = *key.split("."), ""
    try:
        fields = getattr(catalog.load(str(name)), "model_fields", {})
    except InputError:
        return True  # the name is what will be complained of
    return field in fields or field in SECTIONS[section].model_fields


def from_flat(flat: Mapping[str, Any], *, simulated: bool = True) -> Scenario:
    flat = anchored({"data.dir": Scenario().data.dir}, Path()) | dict(flat)
    if "federation.clients" not in flat:
        flat = {**flat, **_a_client_per_site(flat)}
    return parse_scenario(_nest(_model_defaults(flat) | flat), simulated=simulated)


def _model_defaults(flat: Mapping[str, Any]) -> dict[str, Any]:
    """What suits masks and pretrained models, which the plain defaults would not train."""
    if flat.get("data.task") == "segmentation" and "model.name" not in flat:
        return {"model.name": "unet"}
    chose_sgd = flat.get("train.optimizer") == "sgd" or "train.momentum" in flat
    if chose_sgd or not is_pretrained(str(flat.get("model.name"))):
        return {}
    in_part = flat.get("model.lora") or flat.get("model.train") == "head"
    return {"train.optimizer": "adamw", "train.lr": 2e-3 if in_part else 5e-5}


def parse_scenario(values: Mapping[str, Any], *, simulated: bool = True) -> Scenario:
    """Check every section, and fill in the parameters of the strategy and the attack."""
    problems: list[tuple[str, str]] = []

    @contextmanager
    def collecting(section: str) -> Iterator[None]:
        try:
            yield
        except Problems as error:
            problems.extend(error.under(section))

    sections: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        with collecting(name):
            if not isinstance(given := values.get(name, {}), Mapping):
                raise Problems(("", f"is a section; did you mean {name}.name = {given!r}?"))
            sections[name] = kind.parse(given)
    scenario = Scenario(**sections)
    with collecting(""):
        top = {key: value for key, value in values.items() if key not in SECTIONS}
        scenario = Scenario.parse(top | sections)

    # What a rule can honour depends on these two, so it is not judged by their defaults.
    sound = {"federation", "attack"} <= sections.keys()
    for name, catalog, context in [
        ("strategy", STRATEGIES, scenario.round_size(simulated=simulated) if sound else None),
        ("attack", ATTACKS, None),
    ]:
        with collecting(name):
            filled = fill_choice(getattr(scenario, name), catalog, context)
            scenario = scenario.model_copy(update={name: filled})
    also = dict(scenario.attack.also)
    for label, group in also.items():
        with collecting(f"attack.also.{label}"):
            also[label] = fill_choice(group, ATTACKS, None)
    scenario = scenario.with_section("attack", also=also)
    problems += _conflicts(scenario, simulated) if sound else []
    problems += _model_conflicts(scenario) if "model" in sections else []
    problems += [one for one in _unusable_values(values) if one[0] not in dict(problems)]
    if problems:
        raise Problems(*problems)
    return scenario


def _unusable_values(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What no key can take, also no key of a user's own rule or attack."""
    for key, value in flatten(values).items():
        if isinstance(value, int) and abs(value) > MAX_MAGNITUDE and "seed" not in key:
            yield key, f"is beyond {MAX_MAGNITUDE:g}, which is the limit"
        elif isinstance(value, str) and not is_utf8(value):
            yield key, f"{value} is not a UTF-8 name; rename it"


def _conflicts(scenario: Scenario, simulated: bool) -> Iterator[tuple[str, str]]:
    federation = scenario.federation
    # A saved scenario holds every count, also those that this kind of run has no use for.
    for part, whole in (TIER_COUNTS if scenario.two_tiers else []) + ([] if simulated else QUORUM):
        if (count := getattr(federation, part)) > (limit := getattr(federation, whole)):
            yield f"federation.{part}", f"is {count}, but {whole} is only {limit}"
    if (total := scenario.attack.total_fraction) > 1 + 1e-9:
        yield "attack.also", f"the attacks' fractions add up to {total:g}, which is more than 1"
    if scenario.strategy.informed and not simulated:
        yield "strategy.informed", "only a simulation knows who the attackers are"
    if not (scenario.federates or simulated):
        yield "strategy.name", f"{scenario.strategy.name} is a control, for simulation only"
    if scenario.strategy.name == ALONE and federation.clients > MAX_ALONE:
        yield "federation.clients", f"alone trains a model for each, and takes {MAX_ALONE} at most"
    if not scenario.two_tiers:
        return
    if federation.assignment == "similar" and not simulated:
        yield "federation.assignment", "kits fix each device's assistant, so it must be random"
    most = federation.assistants_per_round * -(-federation.clients // federation.assistants)
    if federation.per_round > most:
        yield "federation.per_round", f"a round's assistants have only {most} devices between them"
    if federation.holdout:
        yield "federation.holdout", "fedta's devices do not evaluate, so it must be 0"
    if scenario.attack.assistants > federation.assistants:
        yield "attack.assistants", f"there are only {federation.assistants} assistants"


def _model_conflicts(scenario: Scenario) -> Iterator[tuple[str, str]]:
    data, model = scenario.data, scenario.model
    yield from missing_packages(model)
    if data.text and MODELS.is_built_in(model.name):
        example = "hf:sentence-transformers/all-MiniLM-L6-v2"
        yield "model.name", f"{model.name} cannot read data.text; name one such as {example}"
    if data.task == "segmentation" and is_pretrained(model.name):
        yield "model.name", "hf: and timm: give no masks; use unet, or a model of your own"


def fill_choice(choice: AnyChoice, catalog: Catalog, context: object) -> AnyChoice:
    """Have the named rule or attack check its parameters, and add those left to default."""
    try:
        kind = catalog.load(choice.name)
    except InputError as error:
        raise Problems(("name", str(error))) from None
    if getattr(kind, "catalog", None) is not catalog:
        base = "Attack" if catalog is ATTACKS else "Rule"
        raise Problems(("name", f"{choice.name} is not a subclass of {base}"))
    if inspect.isabstract(kind):
        raise Problems(("name", f"{choice.name} must define {', '.join(kind.__abstractmethods__)}"))
    keys = [*type(choice).model_fields, *kind.model_fields]
    problems = [
        (key, f"unknown key for {choice.name}; {suggest(key, keys)}")
        for key in choice.parameters
        if key not in keys
    ]
    try:
        built = kind.parse({k: v for k, v in choice.parameters.items() if k in keys}, context)
    except Problems as error:
        problems += error.problems
    if problems:
        raise Problems(*problems)
    return choice.model_copy(update=built.model_dump(exclude_none=True))


def dump_scenario(scenario: Scenario) -> str:
    return tomli_w.dumps(scenario.model_dump(exclude_none=True))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if value == {} and prefix == "attack.also.":  # an attack with all its defaults
            flat[f"{prefix}{key}.name"] = key
        elif isinstance(value, Mapping) and prefix + key not in WHOLE_KEYS:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in sorted(flat.items()):  # a key comes before those that extend it
        *sections, leaf = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {section} is a value, not a section")
        table[leaf] = value
    return nested


def _parse_override(pair: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in pair.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, such as train.lr=0.1, not {pair!r}")
    if key.count(".") >= MAX_NESTING:
        raise InputError(f"a key of --set has more than {MAX_NESTING} parts, which is the limit")
    try:
        value = parse_toml(f"value = {text}", f"the value of {key[:60]}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text  # a word needs no quotes
    is_list_of_sites = key == SITES and isinstance(value, list)
    as_typed = key in TEXT_KEYS and not isinstance(value, str) and not is_list_of_sites
    return key, text if as_typed else value


def _a_client_per_site(flat: Mapping[str, Any]) -> dict[str, int]:
    sites, path, column = (flat.get(key) for key in (SITES, "data.path", "data.split_by"))
    if sites and isinstance(sites, str | list) and all(isinstance(one, str) for one in sites):
        return {"federation.clients": len(find_sites(sites))}
    if not (isinstance(path, str) and isinstance(column, str) and Path(path).is_file()):
        return {}
    from fedthorn.core.data.cells import vocabulary
    from fedthorn.core.data.table_file import read_table_file

    cells = read_table_file(Path(path), [column], [column]).column(column)
    return {"federation.clients": len(vocabulary([cells], "the file"))}


def anchored(flat: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The same values, with the paths and the code that they name made absolute."""
    resolved = dict(flat)
    for key, value in flat.items():
        if key == SITES and isinstance(value, list):
            resolved[key] = [anchored({key: one}, folder)[key] for one in value]
        if not isinstance(value, str):
            continue
        if "\0" in value or ((key in PATH_KEYS or holds_code(key)) and len(value) > MAX_PATH):
            raise Problems((key, "is no name that a file could have"))
        if holds_code(key) or (key in (*DATA_KEYS, SITES) and names_code(value)):
            resolved[key] = anchor(value, folder, Path())
        elif key in PATH_KEYS:
            resolved[key] = str((folder / os.path.expanduser(value)).resolve())  # noqa: PTH111 (it never raises)
    return resolved


def code_names(scenario: Scenario) -> dict[str, str]:
    """Each name that may stand for a user's code, with its key."""
    values = flatten(scenario.model_dump(exclude_none=True))
    named = {str(one): key for key, one in values.items() if holds_code(key) or key in DATA_KEYS}
    sites = scenario.data.sites
    return named | dict.fromkeys(sites if isinstance(sites, list) else [], SITES)


def code_files(scenario: Scenario) -> set[Path]:
    """The `.py` files that a scenario names."""
    files = (part.rpartition(":")[0] for name in code_names(scenario) for part in split_chain(name))
    return {Path(file) for file in files if file.endswith(".py")}


def holds_code(key: str) -> bool:
    return key in CODE_KEYS or bool(re.fullmatch(r"attack\.also\..+\.name", key))
