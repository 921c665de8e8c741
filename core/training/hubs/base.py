"""What a hub must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fedthorn.core.config.catalog import HUBS, import_object
from fedthorn.core.config.extras import missing_packages
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError


@dataclass(frozen=True)
class ImageFormat:
    shape: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    """Of pixels from 0 to 1."""
    resample: str
    short_side: int | None
    """The shorter side is scaled to this, and the centre cut out. Without it, nothing is cut."""


@dataclass(frozen=True)
class Network:
    """A model, and what it takes to fine-tune it."""

    module: nn.Module
    head: Sequence[str]
    """The names of the layers that are new, or that make the outputs."""
    lora: dict[str, Any] = field(default_factory=dict)
    """Its own arguments to peft's `LoraConfig`."""
    input_hook: Callable[..., Any] | None = None
    """A forward pre-hook that prepares the inputs, as a tokenizer does."""


@dataclass(frozen=True)
class Hub(ABC):
    source: str
    """A model's name on the hub, or its folder."""

    @abstractmethod
    def image_format(self) -> ImageFormat: ...

    @abstractmethod
    def network(self, schema: Schema) -> Network:
        """The pretrained model with a head for this data. No code of the hub's is ever run."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"cannot load {self.source}: {cause}") from error


def open_hub(name: str) -> Hub:
    if problems := list(missing_packages(ModelSettings(name=name))):
        raise Problems(*problems)
    prefix, _, source = name.partition(":")
    hub: Hub = import_object(HUBS[prefix])(source)
    return hub
