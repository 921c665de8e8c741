"""Writing ONNX graphs as expressions, for the steps that torch cannot trace: text, and resizing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 10
"""The first operator set that can split and match text."""
BATCH = "batch"
Shape = Sequence[int | str]


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. Its arithmetic is in float64, and takes plain numbers as such."""

    graph: Graph
    name: str

    def then(self, kind: str, *others: Any, **attributes: Any) -> Value:
        """The ONNX operator of that name, on this and the others."""
        return self.graph.node(kind, [self, *others], attributes)[0]

    def cast(self, dtype: DTypeLike = np.float64) -> Value:
        return self.then("Cast", to=_element_type(dtype))

    def floor(self) -> Value:
        return self.then("Floor")

    def matches(self, pattern: str) -> Value:
        return self.then("RegexFullMatch", pattern=pattern)

    def choose(self, where_true: Any, where_false: Any) -> Value:
        return self.then("Where", _operand(where_true), _operand(where_false))

    def new_axis(self, place: int = 1) -> Value:
        return self.then("Unsqueeze", [place])

    def length(self, axis: int) -> Value:
        return self.then("Shape").then("Gather", axis).cast()

    def positions(self) -> Value:
        """From 0 to just below this number."""
        return self.graph.constant(0.0).then("Range", self, 1.0)

    def any(self, axis: int) -> Value:
        return self.cast().then("ReduceSum", [axis], keepdims=0) > 0

    def refused(self, *messages: str) -> Value:
        """A zero to add to a result, which stops the runtime if any of these flags is true.

        They have a column for each message. ONNX has no assertion, but an index out of range is
        an error, which onnxruntime reports with the node's name and the index.
        """
        graph, size = self.graph, len(messages)
        flags = self.then("Reshape", [-1, size]).cast(np.float32)
        rows = flags.then("Pad", [1, 0, 0, 0]).then("ArgMax", axis=0, keepdims=0)
        zero, each = graph.constant([0.0]), graph.node("Split", [rows], {"num_outputs": size}, size)
        checks = [
            zero.then("Gather", row, name=f"{message}; idx is the row, counted from 1")
            for row, message in zip(each, messages, strict=True)
        ]
        return checks[0].then("Sum", *checks[1:])

    def __add__(self, other: Any) -> Value:
        return self.then("Add", _operand(other))

    def __sub__(self, other: Any) -> Value:
        return self.then("Sub", _operand(other))

    def __mul__(self, other: Any) -> Value:
        return self.then("Mul", _operand(other))

    def __truediv__(self, other: Any) -> Value:
        return self.then("Div", _operand(other))

    def __floordiv__(self, other: Any) -> Value:
        return self.then("Div", _operand(other)).floor()

    def __mod__(self, other: float) -> Value:
        return self - self // other * other

    def __lt__(self, other: Any) -> Value:
        return self.then("Less", _operand(other))

    def __gt__(self, other: Any) -> Value:
        return self.then("Greater", _operand(other))

    def __and__(self, other: Value | bool) -> Value:
        return self.then("And", other)

    def __or__(self, other: Value | bool) -> Value:
        return self.then("Or", other)

    def __invert__(self) -> Value:
        return self.then("Not")


class Graph:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        """The graph's inner names keep clear of those that are `taken`, such as columns'."""
        self.proto = onnx.GraphProto(name="model")
        self._numbers, self._mark, names = count(), "_", list(taken)
        while any(name.startswith(self._mark) for name in names):
            self._mark += "_"

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        self.proto.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Shape) -> None:
        """An input keeps its name, so an output that would share it gets `_` after its own."""
        while any(one.name == name for one in self.proto.input):
            name += "_"
        self.proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def constant(self, values: Any) -> Value:
        array, name = np.asarray(values), self._new_name()
        array = np.array(values, object) if array.dtype.kind == "U" else array
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def node(
        self, kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1
    ) -> list[Value]:
        given = [(one if isinstance(one, Value) else self.constant(one)).name for one in inputs]
        made = [self._new_name() for _ in range(outputs)]
        self.proto.node.append(helper.make_node(kind, given, made, **attributes))
        return [Value(self, name) for name in made]

    def include(self, other: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """Runs another graph on these values. That graph is used up."""
        other = onnx.compose.add_prefix_graph(other, f"{self._new_name()}/", inplace=True)
        for value, wanted in zip(inputs, other.input, strict=True):
            cast = value.then("Cast", to=wanted.type.tensor_type.elem_type)
            self.proto.node.append(helper.make_node("Identity", [cast.name], [wanted.name]))
        self.proto.node.extend(other.node)
        self.proto.initializer.extend(other.initializer)
        return [Value(self, one.name) for one in other.output]

    def inner(self, build: Callable[..., Sequence[Value]], inputs: int = 0) -> onnx.GraphProto:
        """The body of an `If` or a `Scan`, which holds the nodes that `build` makes."""
        outer, self.proto = self.proto, onnx.GraphProto(name=self._new_name())
        given = [
            Value(self, self.proto.input.add(name=self._new_name()).name) for _ in range(inputs)
        ]
        for value in build(*given):
            self.proto.output.add(name=value.name)
        body, self.proto = self.proto, outer
        return body

    def model(self, **facts: Any) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(self.proto, opset_imports=opsets, ir_version=IR_VERSION, **facts)

    def _new_name(self) -> str:
        return f"{self._mark}{next(self._numbers)}"


def side_by_side(columns: Sequence[Value]) -> Value:
    return columns[0].then("Concat", *columns[1:], axis=1)


def session_of(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _operand(value: Any) -> Any:
    return float(value) if isinstance(value, int) else value


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
