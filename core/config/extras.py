"""The libraries that a plain install leaves out."""

from collections.abc import Iterator
from importlib.util import find_spec

from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.errors import InputError

HUB_PACKAGES = {"hf": "transformers", "timm": "timm"}


def require(package: str, *, extra: str, by: str) -> None:
    """`by` is the key or the option that needs it."""
    if find_spec(package) is None:
        raise InputError(f"{by} needs {package}: pip install 'fedthorn[{extra}]'")


def missing_packages(model: ModelSettings) -> Iterator[tuple[str, str]]:
    """The first key that needs a package that is not installed, with the cure."""
    names = {key: getattr(model, key) or "" for key in ("name", "assistant", "teacher")}
    needs = {key: HUB_PACKAGES.get(name.partition(":")[0]) for key, name in names.items()}
    for key, package in (needs | {"lora": "peft" if model.lora else None}).items():
        if package and find_spec(package) is None:
            yield f"model.{key}", f"needs {package}: pip install 'fedthorn[pretrained]'"
            return
