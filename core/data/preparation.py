"""Images as a pretrained model wants them. The schema records it, so every party does the same."""

from dataclasses import replace
from typing import Any

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.decoding import Decoder, EncodedSource
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.resizing import Resizing
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.training.hubs.base import open_hub

FIELDS = ("shape", "mean", "std", "resizing")


def preparation(scenario: Scenario, stored: Schema | None = None) -> dict[str, Any]:
    """The schema's fields that the model dictates, if it is a pretrained one."""
    if stored is not None:
        return {name: getattr(stored, name) for name in FIELDS if stored.resizing}
    if not is_pretrained(scenario.model.name):
        return {}
    wanted = open_hub(scenario.model.name).image_format()
    channels, *size = wanted.shape
    short_side = wanted.short_side
    if side := scenario.data.image_size:
        short_side, size = short_side and int(short_side * side / min(size)), [side, side]
    return {
        "shape": [channels, *size],
        "mean": [255.0 * value for value in wanted.mean],
        "std": [255.0 * value for value in wanted.std],
        "resizing": Resizing.parse({"short_side": short_side, "interpolation": wanted.resample}),
    }


def prepared(examples: Examples, fields: dict[str, Any]) -> Examples:
    """A named data set's images, resized for each batch."""
    if not fields:
        return examples
    assert isinstance(examples.source, ArraySource)
    schema = examples.schema.model_copy(update=fields)
    decode = Decoder(schema.shape, resizing=schema.resizing)
    return replace(examples, source=EncodedSource(examples.source.values, decode), schema=schema)
