"""Arrays, and the tensors of a user's Dataset, enter as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs, mapped
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.sources import CPU, ArraySource, Rows, Source
from fedthorn.core.errors import InputError
from fedthorn.core.seeds import numpy_generator
from fedthorn.server.export.entrance import Entrance, Probe
from fedthorn.server.export.graph import BATCH, Graph, Value
from fedthorn.server.stored_model import StoredModel

PROBED_ROWS = (slice(0, 8), slice(0, 1), slice(8, 13))
MADE_UP_ROWS = PROBED_ROWS[-1].stop


@dataclass(frozen=True)
class Tensors(Entrance):
    source: Source
    """Examples of the inputs."""
    has_one_shape: bool

    @classmethod
    def of(cls, stored: StoredModel, data: Any) -> Self:
        schema = stored.schema
        if data is not None:
            source = open_to_predict(data, schema, settings=stored.data).inputs(schema)
            if len(source) < 2:
                raise InputError("--data must hold at least two examples")
            return cls(source, bool(schema.shape))
        if schema.kind == "structured":
            raise InputError(
                "this model's inputs are tuples or dicts, or vary in length; name a Dataset of "
                "some examples with --data (data= in Python), from which to learn their form"
            )
        return cls(_made_up(stored), True)

    @property
    def inputs(self) -> dict[str, str]:
        return dict.fromkeys(self.probes()[0].feed, "As in the run's data")

    @property
    def notes(self) -> list[str]:
        if self.has_one_shape:
            return ["Any scaling that the run applied to its arrays is inside the file."]
        return ["Make each batch as the run's Dataset did, with the same padding."]

    def build(self, graph: Graph) -> list[Value]:
        values = []
        for name, array in self.probes()[0].feed.items():
            free = [f"{name}_{axis}" for axis in range(array.ndim)]
            shape = [BATCH, *array.shape[1:]] if self.has_one_shape else free
            values.append(graph.input(name, array.dtype, shape))
        return values

    def probes(self) -> list[Probe]:
        parts = (np.arange(len(self.source))[rows] for rows in PROBED_ROWS)
        batches = (self.source.take(rows, CPU) for rows in parts if len(rows))
        return [Probe(_named(batch), _Batch(batch)) for batch in batches]


@dataclass(frozen=True)
class _Batch(Source):
    """A Dataset may change its examples each time that they are taken, so one batch is kept."""

    inputs: Inputs

    def __len__(self) -> int:
        return 1

    def take(self, rows: Rows, device: torch.device) -> Inputs:
        return self.inputs


def tensors_of(inputs: Inputs) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(note, inputs)
    return found


def _named(inputs: Inputs) -> dict[str, Any]:
    if isinstance(inputs, Tensor):
        return {"inputs": inputs.numpy()}
    parts = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    named = {}
    for key, part in parts:
        name = key if isinstance(key, str) else f"input_{key}"
        if not (tensors := tensors_of(part)):
            raise InputError(f"an ONNX model takes tensors, and {name} is a {type(part).__name__}")
        for place, one in enumerate(tensors):
            named[f"{name}_{place}" if len(tensors) > 1 else name] = one.numpy()
    return named


def _made_up(stored: StoredModel) -> Source:
    """Pixels, numbers around the server's own, or tokens if the model takes no fractions."""
    schema, generator = stored.schema, numpy_generator(0, "export")
    shape = MADE_UP_ROWS, *schema.shape
    if schema.kind == "image":
        return ArraySource(generator.integers(256, size=shape, dtype=np.uint8))
    along = [-1] + [1] * (0 if schema.channels_last else len(shape) - 2)
    mean, std = (np.reshape(one, along) for one in (schema.mean, schema.std))
    numbers = ArraySource(generator.normal(mean, std, shape).astype(np.float32))
    examples = Examples.of(numbers, np.zeros(MADE_UP_ROWS), schema)
    try:
        stored.learner.outputs(stored.learner.read(), examples)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return ArraySource(generator.integers(2, size=shape))
    return numbers
