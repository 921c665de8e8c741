"""`fedthorn list`."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import typer
from rich.table import Table

from fedthorn.api.console import results
from fedthorn.core.config import catalog
from fedthorn.core.config.catalog import ATTACKS, METHODS, MODELS, OBSERVERS, STRATEGIES, TRANSFORMS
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
TOPICS: dict[str, tuple[str, Callable[[], Iterable[Row]]]] = {
    "strategies": ("Strategies (strategy.name)", lambda: _entries(STRATEGIES)),
    "transforms": ("Transforms before a rule, as in clip+nnm+median", lambda: _entries(TRANSFORMS)),
    "methods": ("Training methods (train.method)", lambda: _entries(METHODS)),
    "attacks": ("Attacks (attack.name)", lambda: _entries(ATTACKS)),
    "models": ("Models (model.name)", lambda: [*_entries(MODELS), *PRETRAINED.items()]),
    "observers": ("Installed observers (observers)", lambda: _entries(OBSERVERS)),
    "data": ("Data sets (data.name)", catalog.DATA_SETS.items),
    "presets": ("Presets", lambda: [(name, describe(name)) for name in PRESETS]),
    "keys": ("Scenario keys", lambda: _keys()),
}


def show(
    topic: Annotated[
        Literal[*TOPICS] | None,  # type: ignore[valid-type]
        typer.Argument(help="Only this. `keys` are those of a scenario file."),
    ] = None,
) -> None:
    """List strategies, transforms, methods, attacks, models, data and presets, with parameters."""
    for shown in [topic] if topic else [one for one in TOPICS if one != "keys"]:
        title, rows = TOPICS[shown]
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        for name, text in rows():
            parameter = name.startswith(" ")
            table.add_row(f"  {name}", text.replace("`", ""), style="dim" if parameter else None)
        results.print(title, style="bold")
        results.print(table, "", soft_wrap=False)


def _entries(known: catalog.Catalog) -> Iterator[Row]:
    for name in known.names():
        try:
            entry = known.load(name)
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
