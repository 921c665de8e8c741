"""Images as a pretrained model wants them. The schema records it, so every party does the same."""

from dataclasses import replace
from typing import Any

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.decoding import Decoder, EncodedSource
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.processing import processing
from fedthorn.core.data.resizing import Processor, Resizing
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.hubs.base import open_hub

FIELDS = ("shape", "mean", "std", "resizing")


def preparation(scenario: Scenario, stored: Schema | None = None) -> dict[str, Any]:
    """The schema's fields that the model dictates, if it is a pretrained one."""
    if stored is not None:
        return {name: getattr(stored, name) for name in FIELDS if stored.resizing}
    if not is_pretrained(scenario.model.name):
        return {}
    side = scenario.data.image_size
    channels, settings = open_hub(scenario.model.name).image_format(side)
    processor = Processor(hub=scenario.model.name.partition(":")[0], settings=settings)
    (found := processing(processor, channels)).check()
    if side and found.shape[1:] != [side, side]:
        raise Problems(("data.image_size", "the model's image processor cannot give that size"))
    return {
        "shape": found.shape,
        "mean": found.mean.flatten().tolist(),
        "std": found.std.flatten().tolist(),
        "resizing": Resizing(processor=processor),
    }


def prepared(examples: Examples, fields: dict[str, Any]) -> Examples:
    """A named data set's images, resized for each batch."""
    if not fields:
        return examples
    assert isinstance(examples.source, ArraySource)
    schema = examples.schema.model_copy(update=fields)
    decode = Decoder(schema.shape, fields["resizing"])
    return replace(examples, source=EncodedSource(examples.source.values, decode), schema=schema)
