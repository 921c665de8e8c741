"""Using a run's model on new data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedthorn.core.data.checks import check_inputs, log_findings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.load import open_under
from fedthorn.core.data.raw import Raw
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.tasks.base import Figures, Task
from fedthorn.core.training.scoring import Scores
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.stored_model import load_stored_model


@dataclass(frozen=True)
class Predictions:
    raw: Raw
    task: Task
    outputs: Tensor
    figures: Figures | None
    """The scores, if the data has labels."""

    def table(self) -> Iterator[Sequence[object]]:
        """A header, and then a row per example."""
        names, columns = self.raw.row_names(), self.task.predictions(self.outputs)
        yield ["file" if isinstance(names[0], str) else "row", *columns]
        yield from zip(names, *columns.values(), strict=True)


def predict(folder: RunFolder, location: str, model: str | None = None) -> Predictions:
    stored = load_stored_model(folder, model)
    learner, schema = stored.learner, stored.task.schema
    raw = open_under(schema, location, to_train=False)
    inputs = Examples.of(raw.inputs(schema), np.zeros(len(raw.row_names())), schema)
    log_findings(check_inputs(inputs, location))
    outputs, figures = learner.outputs(learner.read(), inputs), None
    if raw.labels is not None:
        try:
            scores = Scores(outputs, raw.encoded_labels(schema), stored.task, learner.loss)
            figures = {"metric": stored.metric} | scores.in_full(stored.metric)
        except InputError as error:
            log.warning("the predictions are not scored, because %s", error)
    return Predictions(raw, stored.task, outputs, figures)
