"""How each kind of data enters an ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedthorn.core.data.sources import Source
from fedthorn.server.export.graph import Graph, Shape, Value


@dataclass(frozen=True)
class Probe:
    """A batch as the file takes it, and as `predict` stores it before scaling."""

    feed: dict[str, NDArray[Any]]
    source: Source


class Entrance(ABC):
    """Repeats in ONNX what the readers do with NumPy, Arrow or Pillow."""

    @property
    @abstractmethod
    def inputs(self) -> dict[str, str]:
        """What each input holds, by its name, in Markdown."""

    @property
    def notes(self) -> Sequence[str]:
        """What else a caller must know, in Markdown."""
        return []

    @abstractmethod
    def build(self, graph: Graph) -> list[Value]:
        """Declares the inputs, and gives the tensors that `predict` would store for them."""

    @abstractmethod
    def probes(self) -> list[Probe]:
        """Batches of several sizes to check the file on. The model is traced on the first."""

    def restored(self, graph: Graph, masks: Value, shape: Shape) -> tuple[Value, Shape]:
        """Masks at the size of the inputs, and their shape then."""
        return masks, shape
