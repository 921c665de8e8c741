"""Tracing all that `predict` does in torch: the scaling, the model, and the task's answers."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn
from torch.export import Dim

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs, mapped
from fedthorn.core.data.sources import CPU, Source
from fedthorn.core.training.learner import Learner
from fedthorn.server.export.graph import OPSET, Graph, Value
from fedthorn.server.export.tensors import tensors_of
from fedthorn.server.stored_model import StoredModel


class Network(nn.Module):
    def __init__(self, stored: StoredModel, source: Source) -> None:
        """It is traced on the batch that `source` holds."""
        super().__init__()
        self.model, self._stored, self._learner = (
            stored.learner.model.eval(),
            stored,
            stored.learner,
        )
        self._examples = Examples.of(source, np.zeros(len(source)), stored.schema)
        self._batch = self._examples.stored_inputs()

    @torch.no_grad()
    def answers(self, source: Source) -> dict[str, Tensor]:
        return self._answers(source.take(np.arange(len(source)), CPU))

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        given = iter(tensors)
        return tuple(self._answers(mapped(lambda _: next(given), self._batch)).values())

    def by_batch(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        return graph.include(self._traced(tensors_of(self._batch), Dim.AUTO), inputs)

    def by_row(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Slower, but it serves a model whose trace holds for one batch size, as after `len(x)`."""
        traced = self._traced([one[:2] for one in tensors_of(self._batch)], Dim.STATIC)

        def body(*row: Value) -> list[Value]:
            pairs = [one.new_axis(0).then("Gather", [0, 0]) for one in row]
            return [one.then("Gather", 0) for one in graph.include(traced, pairs)]

        scan = {"body": graph.inner(body, len(inputs)), "num_scan_inputs": len(inputs)}
        return graph.node("Scan", inputs, scan, outputs=len(traced.output))

    def _answers(self, inputs: Inputs) -> dict[str, Tensor]:
        return self._stored.task.answers(self._learner.forward(self._examples.scaled(inputs)))

    def _traced(self, given: Sequence[Tensor], batch: Any) -> onnx.GraphProto:
        """It leaves a float64 model in float32, since runtimes lack most layers in float64."""
        schema, settings = self._stored.schema, self._stored.scenario.train
        self._learner = Learner.of(self.model.float(), schema, settings)
        other = Dim.STATIC if schema.shape else Dim.AUTO
        sizes = tuple([batch, *[other] * (one.ndim - 1)] for one in given)
        aten: Any = torch.ops.aten
        exact: dict[Any, Any] = {aten.sigmoid.default: _sigmoid, aten.expm1.default: _expm1}
        with _silence(), torch.no_grad():
            traced = torch.export.export(
                self, (tuple(given),), dynamic_shapes=(sizes,), strict=False
            )
            program = torch.onnx.export(
                traced,
                dynamo=True,
                opset_version=OPSET,
                custom_translation_table=exact,
                verbose=False,
            )
        assert program
        graph: onnx.GraphProto = program.model_proto.graph
        _forget_origins(graph)
        return graph


def _sigmoid(values: Any) -> Any:
    """onnxruntime's own is wrong by 1e-7, which is all of a small probability."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(values)), op.CastLike(1.0, values)))


def _expm1(values: Any) -> Any:
    """`exp(x) - 1` has no digits left in float32, where a probability is near 1."""
    wide = op.Cast(values, to=onnx.TensorProto.DOUBLE)
    return op.CastLike(op.Sub(op.Exp(wide), op.CastLike(1.0, wide)), values)


def _forget_origins(graph: onnx.GraphProto) -> None:
    """Torch notes each node's stack trace, with the paths of this machine."""
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in [graph, *graph.node, *values]:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for attribute in (one for node in graph.node for one in node.attribute):
        if attribute.HasField("g"):
            _forget_origins(attribute.g)


@contextmanager
def _silence() -> Iterator[None]:
    """Torch logs pages on its own workings, and prints the graph of a model that fails."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
