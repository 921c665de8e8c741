"""One ONNX file: an entrance, the traced network, and the classes' names."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from fedthorn.core.errors import InputError
from fedthorn.core.files import replace_file, writing
from fedthorn.core.log import log
from fedthorn.core.tasks.base import Task
from fedthorn.core.tasks.multi_label import MultiLabel
from fedthorn.server.export.card import Card, meaning_of_number, rule_for_classes
from fedthorn.server.export.checks import checked_difference, explaining, require_new
from fedthorn.server.export.entrance import Entrance
from fedthorn.server.export.graph import BATCH, OPSET, Graph, Shape, Value, session_of
from fedthorn.server.export.images import Images
from fedthorn.server.export.markdown import code, literal, literals, table
from fedthorn.server.export.network import Network
from fedthorn.server.export.tables import Table
from fedthorn.server.export.tensors import Tensors
from fedthorn.server.stored_model import StoredModel

MOST_BYTES = 2_000_000_000
"""Of weights. A protobuf holds 2 GiB."""
CURE = (
    "torch.export must be able to trace its forward, which rules out NumPy, TorchScript and "
    "branches on a tensor's values"
)
ROW_BY_ROW = (
    "the model cannot be traced for every batch size, so the file runs it row by row, which is "
    "slower; in its forward, write x.shape[0] for len(x), and squeeze(1) for squeeze()"
)


def export_onnx(stored: StoredModel, card: Card, out: Path, data: Any) -> list[Path]:
    card_file = out.with_suffix(".md")
    if card_file == out:
        raise InputError(f"{out} would be the model card's name too; end it in .onnx")
    require_new(card_file)
    weights = stored.learner.model.state_dict().values()
    if 4 * sum(one.numel() for one in weights if isinstance(one, Tensor)) > MOST_BYTES:
        raise InputError("the model is larger than 2 GB, which is the limit of one ONNX file")

    entrance = _entrance(stored, data)
    graph, content, difference = _checked(stored, entrance)
    usage = _usage(graph.proto, entrance, stored.task, out.name)
    facts = {"File": f"{literal(out.name)}, SHA-256 `{hashlib.sha256(content).hexdigest()}`"}
    text = card.text(usage, facts, difference)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(card_file, text)  # first, so that no model is ever without its card
    try:
        replace_file(out, content)
    except BaseException:
        card_file.unlink()
        raise
    return [out, card_file]


def _entrance(stored: StoredModel, data: Any) -> Entrance:
    schema = stored.schema
    if schema.kind == "table":
        return Table(schema, stored.data.day_first)
    is_picture = schema.kind == "image" and schema.shape[0] in (1, 3)  # arrays may have any number
    return Images(schema) if is_picture else Tensors.of(stored, data)


def _checked(stored: StoredModel, entrance: Entrance) -> tuple[Graph, bytes, float]:
    probes = entrance.probes()
    network = Network(stored, probes[0].source)
    with explaining("the model fails on the inputs that it is checked with"):
        wanted = [network.answers(probe.source) for probe in probes]

    def made(running: Callable[[Graph, list[Value]], list[Value]]) -> tuple[Graph, bytes, float]:
        graph = Graph(entrance.inputs)
        with explaining("the model cannot be exported", CURE):
            answers = dict(zip(wanted[0], running(graph, entrance.build(graph)), strict=True))
        _add_outputs(graph, answers, wanted[0], stored.task, entrance)
        content = _content(graph, stored)
        with explaining("onnxruntime cannot run the exported model, so it was not written"):
            onnx.checker.check_model(content)
            session = session_of(content)
            found = [session.run(None, probe.feed)[0] for probe in probes]
        leading = [next(iter(one.values())).numpy() for one in wanted]
        return graph, content, checked_difference(found, leading)

    with suppress(InputError):
        return made(network.by_batch)
    result = made(network.by_row)
    log.warning(ROW_BY_ROW)
    return result


def _content(graph: Graph, stored: StoredModel) -> bytes:
    model = graph.model(producer_name="FedThorn", producer_version=version("fedthorn"))
    facts = stored.schema.model_dump(include={"classes", "positive", "targets"})
    facts["threshold"] = stored.task.threshold
    known = {key: json.dumps(value) for key, value in facts.items() if value is not None}
    onnx.helper.set_model_props(model, known)
    return bytes(model.SerializeToString())


def _add_outputs(
    graph: Graph,
    answers: Mapping[str, Value],
    examples: Mapping[str, Tensor],
    task: Task,
    entrance: Entrance,
) -> None:
    for name, value in answers.items():
        example = examples[name].numpy()
        shape: Shape = [BATCH, *example.shape[1:]]
        if name != "prediction" or not task.classes:
            graph.output(name, value, example.dtype, shape)
        elif values := task.signature.mask_values:
            dtype = np.min_scalar_type(max(values))
            masks = graph.constant(np.array(values, dtype)).then("Gather", value)
            masks, shape = entrance.restored(graph, masks, shape)
            graph.output(name, masks, dtype, shape)
        elif isinstance(task, MultiLabel):
            graph.output(name, _joined(value, task.classes), object, [BATCH])
        else:
            graph.output(name, graph.constant(task.classes).then("Gather", value), object, shape)


def _joined(flags: Value, labels: list[str]) -> Value:
    """Each row's labels, with `|` between them."""
    texts = flags.then("Gather", 0, axis=1).choose(labels[0], "")
    for place, label in enumerate(labels[1:], 1):
        added = texts.then("Equal", "").choose(label, f"|{label}")
        texts = texts.then("StringConcat", flags.then("Gather", place, axis=1).choose(added, ""))
    return texts


def _usage(graph: onnx.GraphProto, entrance: Entrance, task: Task, file: str) -> list[str]:
    """The card's paragraphs on how to call the file."""
    meanings = _meanings(task)
    feed = [f"    {one.name!r}: ...," for one in graph.input]
    call = [
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({file!r})",
        *("inputs = {  # an array for each", *feed, "}"),
        f"[{', '.join(one.name for one in graph.output)}] = session.run(None, inputs)",
    ]
    return [
        "## Inputs",
        _ports(graph.input, entrance.inputs.values()),
        *entrance.notes,
        "## Outputs",
        _ports(graph.output, (meanings.get(one.name.rstrip("_"), "") for one in graph.output)),
        "## Use",
        f"The file has only standard operators, of ONNX's set {OPSET}. onnxruntime sends telemetry "
        "to Microsoft unless the environment has `ORT_DISABLE_TELEMETRY=1`.",
        code(call),
    ]


def _meanings(task: Task) -> dict[str, str]:
    if not task.classes:
        return {"prediction": meaning_of_number(task)}
    meanings = {"probabilities": f"Along the second axis, of {literals(task.classes)}"}
    if values := task.signature.mask_values:
        meanings["shares"] = "The share of the pixels that each of those classes has"
        return meanings | {"prediction": f"The mask, in which those classes are {values}"}
    joint = ", with `|` between them" * isinstance(task, MultiLabel)
    return meanings | {"prediction": rule_for_classes(task) + joint}


def _ports(ports: Iterable[onnx.ValueInfoProto], meanings: Iterable[str]) -> str:
    rows = []
    for port, meaning in zip(ports, meanings, strict=True):
        tensor = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        shape = " x ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
        rows.append(
            [literal(port.name), dtype.replace("object", "string"), literal(shape), meaning]
        )
    return table(["Name", "Type", "Shape", "Content"], rows)
