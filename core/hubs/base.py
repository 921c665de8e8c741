"""What a hub must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from torch import Tensor, nn

from fedthorn.core.config.catalog import HUBS, import_object
from fedthorn.core.config.extras import missing_packages
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.signature import Signature

Transform = Callable[[Image.Image | Tensor], Tensor]
"""From an image, or its channels as floats from 0 to 255, to what the model takes."""


@dataclass(frozen=True)
class Network:
    """A model, and what it takes to fine-tune it."""

    module: nn.Module
    head: Sequence[str]
    """The names of the layers that are new, or that make the outputs."""
    lora: dict[str, Any] = field(default_factory=dict)
    """Its own arguments to peft's `LoraConfig`."""
    adapt_inputs: Callable[[nn.Module], None] | None = None
    """Makes the finished model take the schema's inputs, as by giving it a tokenizer."""


class Writer(ABC):
    """The `forward` of a model that can also write."""

    @abstractmethod
    def write(self, prompts: list[str], answers: list[str]) -> list[str]:
        """The model's own answer to each prompt. Without prompts, it goes on from `answers`."""


@dataclass(frozen=True)
class Hub(ABC):
    source: str
    """A model's name on the hub, or its folder."""

    @abstractmethod
    def image_format(self, side: int | None) -> tuple[int, dict[str, Any]]:
        """The channels, and the processor's settings as JSON: for that side, or the model's own."""

    @staticmethod
    @abstractmethod
    def transform(settings: dict[str, Any]) -> Transform:
        """The library's own processor. The settings may be a kit's, so they must run no code."""

    @abstractmethod
    def network(self, signature: Signature, outputs: int) -> Network:
        """The pretrained model with a new head for this data. No code of the hub's is ever run."""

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
    prefix, _, source = name.partition(":")
    return hub_class(prefix)(source)


def hub_class(prefix: str) -> type[Hub]:
    if prefix not in HUBS:
        raise InputError(f"models from {prefix} need a newer FedThorn")
    if problems := list(missing_packages(ModelSettings(name=f"{prefix}:any"))):
        raise Problems(*problems)
    hub: type[Hub] = import_object(HUBS[prefix])
    return hub
