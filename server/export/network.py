"""Tracing all that `predict` does in torch: the scaling, the model, and the task's answers."""

import io
import logging
import warnings
from collections.abc import Iterator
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
from fedthorn.server.export.graph import OPSET
from fedthorn.server.export.tensors import tensors_of
from fedthorn.server.stored_model import StoredModel


class Network(nn.Module):
    def __init__(self, stored: StoredModel, source: Source) -> None:
        super().__init__()
        self.model, self._stored = stored.learner.model.eval(), stored
        self._learner = stored.learner
        self._examples = Examples.of(source, np.zeros(len(source)), stored.schema)

    @torch.no_grad()
    def answers(self, source: Source) -> dict[str, Tensor]:
        return self._answers(source.take(np.arange(len(source)), CPU))

    def to_onnx(self) -> onnx.GraphProto:
        """It leaves a float64 model in float32, since runtimes lack most layers in float64."""
        stored = self._stored
        self._learner = Learner.of(self.model.float(), stored.schema, stored.scenario.train)
        self._form = self._examples.stored_inputs()
        given = tuple(tensors_of(self._form))
        free = [
            {0: Dim.DYNAMIC} if stored.schema.shape else dict.fromkeys(range(one.ndim), Dim.AUTO)
            for one in given
        ]
        exact = {torch.ops.aten.sigmoid.default: _sigmoid, torch.ops.aten.expm1.default: _expm1}
        with _silence(), torch.no_grad():
            traced = torch.export.export(
                self, (given,), dynamic_shapes=(tuple(free),), strict=False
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

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        given = iter(tensors)
        return tuple(self._answers(mapped(lambda _: next(given), self._form)).values())

    def _answers(self, inputs: Inputs) -> dict[str, Tensor]:
        return self._stored.task.answers(self._learner.forward(self._examples.scaled(inputs)))


def _sigmoid(values: Any) -> Any:
    """onnxruntime's own is wrong by 1e-7, which is all of a small probability."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(values)), op.CastLike(1.0, values)))


def _expm1(values: Any) -> Any:
    """`exp(x) - 1` is 0 in float32 for a probability near 1, whose logit would be infinite."""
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
