"""Using a run's model on new data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from fedthorn.core.data.checks import check_inputs, log_findings, refuse_other_units
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.grouping import groups_if_any
from fedthorn.core.data.label_forms import encoded_labels
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.raw import Raw, labelled_rows
from fedthorn.core.errors import InputError
from fedthorn.core.hubs.base import Writer
from fedthorn.core.log import log
from fedthorn.core.tasks.base import Figures, Labels, Task
from fedthorn.core.training.scoring import Scores
from fedthorn.server.stored_model import StoredModel


@dataclass(frozen=True)
class Predictions:
    raw: Raw
    task: Task
    outputs: Tensor
    figures: Figures | None
    """The scores, if the data has labels."""
    write: Callable[[], list[str]] | None = None
    """A language model's own texts, which take long and are not needed for the scores."""

    def columns(self) -> dict[str, Any]:
        written = {"prediction": self.write()} if self.write else {}
        return written | self.task.predictions(self.outputs)

    def table(self) -> Iterator[Sequence[object]]:
        """A header, and then a row per example."""
        names, columns = self.raw.row_names(), self.columns()
        yield ["file" if isinstance(names[0], str) else "row", *columns]
        yield from zip(names, *map(_as_texts, columns.values()), strict=True)

    def masks(self) -> list[Labels]:
        """For segmentation, each example's mask, at the size of its image."""
        masks = self.task.masks(self.outputs)
        return [] if masks is None else [self._restored(*pair) for pair in enumerate(masks)]

    def _restored(self, row: int, mask: Labels) -> Labels:
        if (size := self.raw.original_size(row)) is None:
            return mask
        return np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def predict(stored: StoredModel, data: Any, *, ignore_checks: bool = False) -> Predictions:
    learner, schema = stored.learner, stored.schema
    raw = open_to_predict(data, schema, settings=stored.data)
    inputs = Examples.of(raw.inputs(schema), np.zeros(len(raw.row_names())), schema)
    log_findings(findings := check_inputs(inputs, raw.origin))
    if not ignore_checks:
        refuse_other_units(findings)
    outputs, figures = learner.outputs(learner.read(), inputs), None
    if raw.has_labels(schema):
        try:
            figures = _figures(stored, outputs, raw)
        except InputError as error:
            log.warning("the predictions are not scored, because %s", error)
    writer = learner.model.forward
    write = partial(writer.write, *inputs.stored_inputs()) if isinstance(writer, Writer) else None
    return Predictions(raw, stored.task, outputs, figures, write)


def _figures(stored: StoredModel, outputs: Tensor, raw: Raw) -> Figures | None:
    labels = encoded_labels(raw, stored.schema)
    if not len(rows := labelled_rows(labels, stored.schema)):
        return None
    groups = groups_if_any(raw, stored.schema, stored.data)
    loss = _not_imported if stored.own_loss else stored.learner.loss
    scores = Scores(outputs, labels, stored.task, loss, groups).at(rows)
    figures = {"metric": stored.metric} | scores.in_full(stored.metric)
    return {name: one for name, one in figures.items() if not (name == "loss" and stored.own_loss)}


def _not_imported(outputs: Tensor, labels: Tensor) -> Tensor:
    """Stands in for a user's loss. The task's own may not fit a model that was made for that."""
    return outputs.new_tensor(math.nan)


def _as_texts(column: Any) -> list[str]:
    if not isinstance(column, np.ndarray):
        return list(column)
    style = ".6g" if column.dtype == np.float32 else ".7g"
    return [format(value, style) for value in column.tolist()]
