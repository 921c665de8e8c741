"""Using a finished run's model on new data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from fedthorn.core.config.scenario import TWO_TIERS, ModelSettings, TrainSettings
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.load import open_under
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.metrics import measure
from fedthorn.core.training.models import Nested, build_model, load_weights
from fedthorn.server.checkpoint import tensors_sha256
from fedthorn.server.run_folder import RunFolder


@dataclass(frozen=True)
class Predictions:
    raw: Raw
    schema: Schema
    outputs: Tensor
    figures: dict[str, Any] | None
    """If the data has labels."""

    def table(self) -> Iterator[Sequence[object]]:
        """A header, and then a row per example."""
        names, columns = self.raw.row_names(), self.schema.task.predictions(self.outputs)
        yield ["file" if isinstance(names[0], str) else "row", *columns]
        yield from zip(names, *columns.values(), strict=True)


def predict(folder: RunFolder, location: str, model: str | None = None) -> Predictions:
    summary = folder.summary()
    schema, stored = folder.schema(), read_toml(folder.scenario_file)
    # Only the model's code is needed: not the rule's, the attack's or the training data's.
    named = ModelSettings.parse(stored["model"])
    network = build_model(model or named.name, schema, 0)
    if stored["strategy"]["name"] == TWO_TIERS:
        teacher = build_model(stored["model"]["teacher"], schema, 0)
        network = Nested(network, teacher) if stored["strategy"]["form"] == "nested" else teacher
    load_weights(network, folder.model_file())
    if tensors_sha256(load_file(folder.model_file())) != summary["model_sha256"]:
        raise InputError(
            f"{folder.model_file()} is damaged: it is not the model that the run saved"
        )
    learner = Learner.of(network, schema, TrainSettings(loss=stored["train"]["loss"]))

    raw = open_under(schema, location)
    inputs = Examples.of(raw.inputs(schema), np.zeros(len(raw.row_names())), schema)
    outputs, figures = learner.outputs(learner.read(), inputs), None
    if raw.labels is not None:
        try:
            labels = raw.encoded_labels(schema)
            figures = measure(outputs, labels, schema.task, learner.loss, in_full=True)
        except InputError as error:
            log.warning("the predictions are not scored, because %s", error)
    return Predictions(raw, schema, outputs, figures)
