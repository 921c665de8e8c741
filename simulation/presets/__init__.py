"""Scenarios that come with FedThorn. A preset's first line says what it is."""

from pathlib import Path

from fedthorn.core.errors import InputError, suggest

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def find_scenario(name: str) -> Path:
    """A scenario's file, by its path or by a preset's name."""
    if Path(name).is_file():
        return Path(name)
    if name in PRESETS:
        return PRESETS[name]
    if name.endswith(".toml") or Path(name).name != name:
        raise InputError(f"there is no file {name}")
    raise InputError(f"{name!r} is neither a file nor a preset; {suggest(name, PRESETS)}")


def describe(name: str) -> str:
    return PRESETS[name].read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
