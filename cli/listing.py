"""`fedthorn list`."""

import inspect
import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import chain
from typing import Annotated, Any

import typer
from rich.table import Table

from fedthorn.api.console import results
from fedthorn.core.config.catalog import (
    ATTACKS,
    DATA_SETS,
    METHODS,
    MODELS,
    STRATEGIES,
    TRANSFORMS,
    Catalog,
)
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Settings
from fedthorn.core.config.validation import SECTIONS
from fedthorn.core.errors import InputError
from fedthorn.simulation.presets import PRESETS, describe

Row = tuple[str, str]
PRETRAINED = {
    "hf:NAME": "A text or image model from the Hugging Face Hub, or from a folder.",
    "timm:NAME": "An image model of timm's, or one from a folder.",
}


class Topic(StrEnum):
    strategies = "strategies"
    transforms = "transforms"
    methods = "methods"
    attacks = "attacks"
    models = "models"
    data = "data"
    presets = "presets"
    keys = "keys"
    steps = "steps"
    """The same as `transforms`."""


def show(
    topic: Annotated[
        Topic | None, typer.Argument(help="Only this. `keys` are those of a scenario file.")
    ] = None,
) -> None:
    """List strategies, transforms, methods, attacks, models, data and presets, with parameters."""
    topics: dict[Topic, tuple[str, Iterable[Row]]] = {
        Topic.strategies: ("Strategies (strategy.name)", _entries(STRATEGIES)),
        Topic.transforms: ("Transforms before a rule, as in clip+nnm+median", _entries(TRANSFORMS)),
        Topic.methods: ("Training methods (train.method)", _entries(METHODS)),
        Topic.attacks: ("Attacks (attack.name)", _entries(ATTACKS)),
        Topic.models: ("Models (model.name)", chain(_entries(MODELS), PRETRAINED.items())),
        Topic.data: ("Data sets (data.name)", DATA_SETS.items()),
        Topic.presets: ("Presets", ((name, describe(name)) for name in PRESETS)),
        Topic.keys: ("Scenario keys", _keys()),
    }
    topic = Topic.transforms if topic == Topic.steps else topic
    for shown in [topic] if topic else [one for one in topics if one != Topic.keys]:
        title, rows = topics[shown]
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        for name, text in rows:
            parameter = name.startswith(" ")
            table.add_row(f"  {name}", text.replace("`", ""), style="dim" if parameter else None)
        results.print(title, style="bold")
        results.print(table, "", soft_wrap=False)


def _entries(catalog: Catalog) -> Iterator[Row]:
    for name in catalog.names():
        try:
            entry = catalog.load(name)
        except InputError as error:  # one broken plug-in should not hide the rest
            yield name, str(error)
            continue
        yield name, (inspect.getdoc(entry) or "").partition("\n")[0]
        if hasattr(entry, "model_fields"):
            yield from _fields(entry, "  ")


def _keys() -> Iterator[Row]:
    yield from _fields(Scenario, "")
    for section, kind in SECTIONS.items():
        yield from _fields(kind, f"{section}.")


def _fields(kind: type[Settings], prefix: str) -> Iterator[Row]:
    for name, field in kind.model_fields.items():
        default: Any = field.default
        if field.description:
            plain = isinstance(default, str | int | float)
            value = f" = {json.dumps(default)}" if plain else ""
            yield f"{prefix}{name}{value}", " ".join(field.description.split())
