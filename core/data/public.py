"""FedTA's public set, as the `.npz` file in an assistant's kit."""

import io
import json
from pathlib import Path

import numpy as np

from fedthorn.core.data.arrays import read_npz
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource, TextSource
from fedthorn.core.errors import InputError


def packed(examples: Examples) -> bytes:
    if (kind := examples.schema.kind) == "structured":
        raise InputError(f"an assistant's kit cannot hold a public set of {kind} data")
    inputs, stream = examples.stored_inputs(), io.BytesIO()
    # As JSON, since NumPy's own strings all take the room of the longest.
    array = (
        np.frombuffer(json.dumps(inputs).encode(), np.uint8) if kind == "text" else inputs.numpy()
    )
    np.savez_compressed(stream, inputs=array, labels=examples.labels)
    return stream.getvalue()


def unpacked(file: Path, schema: Schema) -> Examples:
    stored, damaged = read_npz(file), InputError(f"{file} is damaged; copy the kit again")
    if stored.keys() != {"inputs", "labels"}:
        raise damaged
    inputs, labels = stored["inputs"], stored["labels"]
    if schema.kind != "text":
        return Examples.of(ArraySource(inputs), labels, schema)
    try:
        texts = json.loads(inputs.tobytes())
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(texts, list) or [*map(type, texts)] != [str] * len(labels):
        raise damaged
    return Examples.of(TextSource(texts), labels, schema)
