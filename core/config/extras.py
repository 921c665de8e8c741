"""The libraries for pretrained models, which a plain install leaves out."""

from collections.abc import Iterator
from importlib.util import find_spec

from fedthorn.core.config.sections import ModelSettings

HUB_PACKAGES = {"hf": "transformers", "timm": "timm"}


def missing_packages(model: ModelSettings) -> Iterator[tuple[str, str]]:
    """The first key that needs a package that is not installed, with the cure."""
    names = {key: getattr(model, key) or "" for key in ("name", "assistant", "teacher")}
    needs = {key: HUB_PACKAGES.get(name.partition(":")[0]) for key, name in names.items()}
    for key, package in (needs | {"lora": "peft" if model.lora else None}).items():
        if package and find_spec(package) is None:
            yield f"model.{key}", f"needs {package}: pip install 'fedthorn[pretrained]'"
            return
