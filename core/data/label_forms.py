"""Turning labels as a user wrote them into the arrays that a task takes. Each task names a form."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.limits import MAX_CLASSES
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.cells import Cells, extended, vocabulary
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import IGNORED, Labels
from fedthorn.core.tasks.language_model import label_of

MOST_UNREPEATED = 20
"""More labels than this are no classes if they hardly repeat."""
VOID = 255
"""Among class numbers, this marks a pixel without a label, as in Pascal VOC and Cityscapes."""
MOST_GUESSED_CLASSES = 32
"""More values than this point to masks that were blurred, or saved as JPEG."""
NO_AND_YES = ["0", "1", "no", "yes", "false", "true"]

Fields = dict[str, Any]


@dataclass(frozen=True)
class LabelArrays:
    """An array of labels for each example, where `Cells` hold one label for each."""

    values: NDArray[Any]
    where: Callable[[int], str]
    """Names an example's labels, for a message."""
    names: Sequence[str] = ()

    def refuse(self, bad: NDArray[np.bool_], complaint: str) -> None:
        if bad.any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            raise InputError(f"{self.where(int(place[0]))} holds {self.values[place]}, {complaint}")

    def columns(self) -> list[Cells]:
        if self.values.ndim != 2 or self.values.shape[1] > MAX_CLASSES:
            shape = list(self.values.shape[1:])
            raise InputError(
                f"{self.where(0)} has shape {shape}, not a row of up to {MAX_CLASSES:,} numbers"
            )
        return [Cells(pa.array(one), self.where) for one in self.values.T.astype(np.float64)]


class Labelled(Protocol):
    """Some data. Each method raises an `InputError` if its labels have the other form."""

    def given_labels(self) -> Cells: ...

    def label_cells(self, schema: Schema) -> list[Cells]: ...

    def label_arrays(self, schema: Schema) -> LabelArrays: ...


def labels_of_array(
    values: NDArray[Any], where: Callable[[int], str], names: Sequence[str] = ()
) -> Cells | LabelArrays:
    if values.size == len(values):
        return Cells(pa.array(values.ravel()), where, from_tensors=True)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{where(0)} must be one label, or an array of numbers")
    return LabelArrays(values, where, names)


class Form(ABC):
    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        """The schema's fields that say what a label is, from the server's own data.

        Any classes that `inputs` has are an earlier run's.
        """
        return {}

    @abstractmethod
    def encode(self, part: Labelled, schema: Schema) -> Labels: ...

    def text_inputs(
        self, texts: list[str], labels: Cells | None, schema: Schema
    ) -> Sequence[str | tuple[str, str]]:
        """What a model is given for each of a table's texts."""
        return texts


@dataclass(frozen=True)
class Numbers(Form):
    """One, or one for each of the schema's `targets`."""

    are_counts: bool = False

    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        units = [cells.unit() for cells in parts[0].label_cells(inputs)]
        if len(units) == 1 and not data.targets:
            return {"label_unit": units[0]}
        return {"label_unit": units, "targets": data.targets or [*map(str, range(len(units)))]}

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        columns, units = part.label_cells(schema), np.atleast_1d(schema.label_unit).tolist()
        if len(columns) != schema.outputs:
            problem = f"has {len(columns)} numbers, not {schema.outputs}; see data.label"
            raise InputError(f"{columns[0].where(0)} {problem}")
        numbers = [_numbers(cells, unit) for cells, unit in zip(columns, units, strict=True)]
        for cells, values in zip(columns, numbers, strict=True) if self.are_counts else ():
            cells.refuse(values < 0, "is negative, so it is no count")
        return schema.task.scaled(np.stack(numbers, axis=1))


class EventAndTime(Form):
    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        columns = [self._columns(part, inputs) for part in parts]
        if not any(yes_or_no(events).any() for events, _ in columns):
            raise Problems(("data.event", "the server's data has no event to score a model on"))
        return {"label_unit": columns[0][1].unit()}

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        events, times = self._columns(part, schema)
        came = yes_or_no(events)
        events.refuse(came == IGNORED, "is empty or missing", events.cure_for_gaps)
        durations = _numbers(times, str(schema.label_unit))
        times.refuse(durations < 0, "is negative, so it is no time to an event")
        return np.stack([came, durations], axis=1).astype(np.float32)

    def _columns(self, part: Labelled, schema: Schema) -> list[Cells]:
        if len(columns := part.label_cells(schema)) != 2:
            raise InputError(
                f"{columns[0].where(0)} is no event with its time: name a table's time in "
                "data.label and its event in data.event, or give each label as (event, time)"
            )
        if (times := columns[1]).holds_dates:
            raise InputError(f"{times.where(0)} is a date; give the time since follow-up began")
        return columns


class Answer(Form):
    """A text to write. The model is given it after its prompt, and says how likely it is."""

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        texts = (cells := part.given_labels()).texts()
        if cells.from_tensors:
            raise InputError(f"{cells.where(0)} is in no table, which a language model needs")
        cells.refuse(np.array([not text for text in texts]), "is empty", cells.cure_for_gaps)
        return np.fromiter(map(label_of, texts), np.int64)

    def text_inputs(
        self, texts: list[str], labels: Cells | None, schema: Schema
    ) -> Sequence[tuple[str, str]]:
        blank = [""] * len(texts)
        prompts = blank if schema.text == schema.label else texts
        return list(zip(prompts, blank if labels is None else labels.texts(), strict=True))


class OneClass(Form):
    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        labels = [part.given_labels() for part in parts]
        no_class = str(IGNORED) if labels[0].from_tensors else None
        classes = data.classes or [c for c in vocabulary(labels, "data.classes") if c != no_class]
        classes = extended(known := inputs.classes or [], classes)
        if not 2 <= len(classes) <= MAX_CLASSES:
            problem = f"the labels have {len(classes):,} different values, not 2 to {MAX_CLASSES:,}"
            raise Problems(("data.classes", f"{problem}; list the classes, or check data.label"))
        examples = sum(map(len, labels))
        if data.classes is None and len(classes) > len(known) + max(MOST_UNREPEATED, examples / 2):
            raise Problems(("data.label", _hardly_repeats(len(classes), examples)))
        return {"classes": classes}

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        labels, classes = part.given_labels(), schema.task.classes
        if not labels.from_tensors or str(IGNORED) not in set(labels.names()) - set(classes):
            return labels.codes(classes, "classes")
        codes = labels.codes([*classes, str(IGNORED)], "classes")
        return np.where(codes < len(classes), codes, IGNORED)


class Flags(Form):
    """A 0 or a 1 for each of several labels."""

    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        labels = parts[0].label_arrays(inputs)
        if (count := labels.values[0].size) > MAX_CLASSES:
            problem = f"an example has {count:,} labels, and the limit is {MAX_CLASSES:,}"
            raise Problems(("data.task", problem))
        return {"classes": list(data.classes or labels.names or map(str, range(count)))}

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        labels, names = part.label_arrays(schema), schema.task.classes
        if (shape := list(labels.values.shape[1:])) != [len(names)]:
            raise InputError(f"{labels.where(0)} has shape {shape}, not {len(names)} labels")
        cure = f'not 0, 1 or {IGNORED} for none; numbers need "regression" or "survival"'
        labels.refuse(~np.isin(labels.values, [0, 1, IGNORED]), cure)
        by_name = sorted(labels.names) == sorted(names)
        order = [labels.names.index(name) for name in names] if by_name else slice(None)
        return labels.values[:, order].astype(np.float32)


class Mask(Form):
    def describe(self, parts: Sequence[Labelled], data: DataSettings, inputs: Schema) -> Fields:
        masks = [_masks_of(part, inputs) for part in parts]
        seen = {int(value) for one in masks for value in np.unique(one.values)} - {IGNORED}
        names = data.classes or list(masks[0].names)
        numbered = 1 in seen or len(names) > 2
        values = _mask_values(sorted(seen - {VOID} if numbered else seen), names)
        # Where the server saw only 0 and 1, a site's 255 is more likely its way to write 1.
        void = numbered and VOID not in values and (VOID in seen or len(values) > 2)
        return {
            "classes": names or list(map(str, values)),
            "mask_shape": list(masks[0].values.shape[1:]),
            "mask_values": values,
            "void_value": VOID if void else None,
        }

    def encode(self, part: Labelled, schema: Schema) -> Labels:
        masks, values = _masks_of(part, schema), schema.mask_values or []
        if (shape := list(masks.values.shape[1:])) != schema.mask_shape:
            raise InputError(f"{masks.where(0)} has shape {shape}, not {schema.mask_shape}")
        labels = np.full(masks.values.shape, -1, np.int8 if len(values) < 128 else np.int16)
        for number, value in enumerate(values):
            labels[masks.values == value] = number
        labels[np.isin(masks.values, [IGNORED, schema.void_value or IGNORED])] = IGNORED
        known = ", ".join(map(str, values[:12]))
        masks.refuse(labels == -1, f"but the federation's masks hold {known}; see data.classes")
        return labels


FORMS: dict[str, Form] = {
    "numbers": Numbers(),
    "counts": Numbers(are_counts=True),
    "event and time": EventAndTime(),
    "answer": Answer(),
    "class": OneClass(),
    "flags": Flags(),
    "mask": Mask(),
}


def form_of(schema: Schema) -> Form:
    return FORMS[schema.task.label_form]


def encoded_labels(part: Labelled, schema: Schema) -> Labels:
    return form_of(schema).encode(part, schema)


def yes_or_no(cells: Cells) -> NDArray[Any]:
    """1, 0, or `IGNORED` for an empty cell."""
    codes = cells.codes(NO_AND_YES, "", allow_missing=True, other=True)
    if (neither := codes == len(NO_AND_YES)).any():
        row = int(neither.argmax())
        raise InputError(f"{cells.where(row)}: {cells.texts()[row][:60]!r} is not 0 or 1")
    return np.where(codes < 0, IGNORED, codes % 2)


def _numbers(labels: Cells, unit: str) -> NDArray[np.float64]:
    # No check of a site looks at the size of its labels, so 12 must not meet 0.12 unseen.
    if (labels.unit(unit) == "%") != (unit == "%"):
        raise InputError(
            f"{labels.where(0)} begins labels that have a % sign either here or at the "
            "server, but not at both; write them alike"
        )
    return labels.numbers()


def _hardly_repeats(values: int, examples: int) -> str:
    return (
        f"the label has {values:,} different values in {examples:,} examples, so they are no "
        'classes. For a quantity, set data.task = "regression". For answers in free text, name '
        'them in data.text and their prompts in data.prompt, for the task "language-model". '
        "If they are classes, list them in data.classes"
    )


def _masks_of(part: Labelled, schema: Schema) -> LabelArrays:
    masks = part.label_arrays(schema)
    values = masks.values.reshape(len(masks.values), *masks.values[0].squeeze().shape)
    if values.dtype.kind in "fi":
        whole = (values % 1 == 0) & ((values >= 0) | (values == IGNORED))
        masks.refuse(~whole.reshape(masks.values.shape), "which is no class's number")
    return LabelArrays(values, masks.where, masks.names)


def _mask_values(seen: list[int], names: Sequence[str]) -> list[int]:
    """The value of each class, from those in the server's masks and any names that are given."""
    if names and all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        return list(map(int, names))
    if names:
        return seen if len(seen) == len(names) else list(range(len(names)))
    if not 2 <= len(seen) <= MOST_GUESSED_CLASSES:
        problem = f"the server's masks hold {len(seen):,} different values"
        raise Problems(("data.classes", f"{problem}; list the classes, and save no mask as JPEG"))
    return seen
