"""Examples from a torch Dataset, whose inputs are used as the user made them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from fedthorn.core.config.catalog import import_object
from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.objects import cached_for_call
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.digests import Digests, of_item
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.groups import GROUPS, group_cells
from fedthorn.core.data.inputs import Inputs, collated
from fedthorn.core.data.label_forms import LabelArrays, labels_of_array
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU, ArraySource, ItemSource, Rows, Source, TextSource
from fedthorn.core.errors import InputError
from fedthorn.core.generators import seeded_globals
from fedthorn.core.seeds import derive

LABEL_KEYS = ("label", "labels")


@dataclass(frozen=True)
class DatasetSource(ItemSource):
    origin: Any
    """The Dataset, or the name of the function with which each worker makes it for itself."""
    label: str | None = None
    own_collate: bool = True
    known_digests: Digests = field(default_factory=lambda: np.zeros(0, np.uint64))
    """From the one pass over all examples, which can be slow."""

    @property
    def dataset(self) -> Any:
        return _made_by(self.origin) if isinstance(self.origin, str) else self.origin

    @property
    def collate_fn(self) -> Any:
        return getattr(self.dataset, "collate_fn", None) if self.own_collate else None

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, row: int) -> Any:
        return self.dataset[row]

    def take(self, rows: Rows, device: torch.device) -> Inputs:
        """Random changes follow the seed of the training, and not what this process drew before."""
        with seeded_globals(derive(torch.initial_seed(), *rows.tolist())):
            return super().take(rows, device)

    def digest(self, row: int) -> int:
        return int(self.known_digests[row])

    def collate(self, items: list[Any]) -> Inputs:
        if self.collate_fn:
            return split_example(self.collate_fn(items), self.label)[0]
        return collated([split_example(item, self.label)[0] for item in items])


class RawDataset(Raw):
    kinds = {"array", "structured", "text"}

    def __init__(self, origin: str, dataset: Any, reading: Reading) -> None:
        """`dataset` is one, or names the function that makes it."""
        self.origin, self.source = origin, DatasetSource(dataset, reading.label)
        dataset = self.source.dataset
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise InputError(f"{origin} must give a torch Dataset that has a length and examples")
        self.forms: set[tuple[int, ...] | str] = set()
        with seeded_globals(0):
            labels, digests = map(list, zip(*map(self._read, range(len(dataset))), strict=True))
        with seeded_globals(0):
            # Inputs that a generator of its own changes can be told only by their place.
            if self._read(0)[1] != digests[0]:
                digests = [of_item((origin, row)) for row in range(len(dataset))]
        self.source = replace(self.source, known_digests=np.array(digests, np.uint64))
        if (groups := _attribute(dataset, name := reading.group or GROUPS)) is not None:
            self.groups = group_cells(groups, len(dataset), f"{origin}: {name}")
        self.labels = None if any(one is None for one in labels) else self._labels(labels)
        try:
            self.source.take(np.array([0, len(dataset) - 1]), CPU)
        except Exception as error:
            raise InputError(f"{origin}: its examples make no batch: {error}") from error

    def row_names(self) -> range:
        return range(len(self.source))

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        form, *others = set().union(*(raw.forms for raw in files))
        if form == "text" and not others:
            return {"kind": "text", "shape": [], "text": "text", "max_tokens": data.max_tokens}
        if others or isinstance(form, str) or files[0].source.collate_fn:
            return {"kind": "structured", "shape": []}
        return {"kind": "array", "shape": list(form)}

    def _source(self, schema: Schema) -> Source:
        if schema.kind == "structured":
            return self.source
        if (needed := "text" if schema.kind == "text" else tuple(schema.shape)) not in self.forms:
            found = sorted(map(_in_words, self.forms))[0]
            raise InputError(f"{self.origin} has inputs {found}, not {_in_words(needed)}")
        if len(self.forms) > 1:
            raise InputError(f"{self.origin} must give only inputs {_in_words(needed)}")
        plain = replace(self.source, own_collate=False)
        return TextSource(plain.take(np.arange(len(plain)), CPU)) if needed == "text" else plain

    def _read(self, row: int) -> tuple[Any, int]:
        """An example's label, and the digest of its inputs."""
        try:
            inputs, given = split_example(self.source.item(row), self.source.label)
            self.forms.add(self._form(inputs))
            return given if given is None else _as_array(given), of_item(inputs)
        except Exception as error:
            raise InputError(
                f"{self.origin}: example {row} is not an input of tensors and a label: {error}"
            ) from error

    def _form(self, inputs: Any) -> tuple[int, ...] | str:
        if self.source.collate_fn and not isinstance(inputs, torch.Tensor | np.ndarray):
            return "structured"
        if isinstance(batch := collated([inputs]), torch.Tensor):
            return tuple(batch.shape[1:])
        return "text" if isinstance(inputs, str) else "structured"

    def _labels(self, labels: list[Any]) -> Cells | LabelArrays:
        def where(row: int) -> str:
            return f"{self.origin}, the label of example {row}"

        if odd := next((row for row, one in enumerate(labels) if one.shape != labels[0].shape), 0):
            raise InputError(
                f"{where(odd)} has shape {list(labels[odd].shape)}, and the first "
                f"{list(labels[0].shape)}; give them one shape, by resizing or padding with -100"
            )
        names = [str(name) for name in getattr(self.source.dataset, "classes", [])]
        if labels[0].ndim or not names:
            return labels_of_array(np.stack(labels), where, names)
        # An ImageFolder numbers only the classes that it found, so their names are what lines up.
        named: dict[object, str] = dict(enumerate(names))
        texts = [named.get(one.item(), str(one.item())) for one in labels]
        return Cells(pa.array(texts), where, from_tensors=True)


def split_example(example: Any, label: str | None = None) -> tuple[Any, Any]:
    """The inputs and the label of an example, or of a batch. The label comes last, or by name."""
    if isinstance(example, Mapping):
        keys = [key for key in (label, *LABEL_KEYS) if key in example]
        inputs = {key: value for key, value in example.items() if key not in keys}
        return inputs, example[keys[0]] if keys else None
    if not isinstance(example, tuple | list):
        return example, None
    if len(example) == 1:
        return example[0], None
    return example[0] if len(example) == 2 else tuple(example[:-1]), example[-1]


def in_memory(dataset: Dataset[Any]) -> Examples:
    """A small Dataset, read once and left as it is."""
    items = _Items(DataLoader(dataset, batch_size=None, collate_fn=lambda item: item))
    if not items:
        raise InputError("the reference set is empty")
    items.collate_fn = getattr(dataset, "collate_fn", None)
    given = [split_example(item)[1] for item in items]
    if any(label is None for label in given):
        raise InputError("each example of the reference set must be an (input, label) pair")
    labels = default_collate([torch.as_tensor(label) for label in given]).cpu()
    labels = labels.float() if labels.is_floating_point() else labels.long()

    raw = RawDataset("the reference set", items, Reading())
    schema = Schema(**raw.describe([raw], DataSettings(), Complaints()), classes=None)
    source = raw.inputs(schema)
    if schema.kind == "array":
        source = ArraySource(source.take(np.arange(len(items)), CPU).numpy())
    return Examples.of(source, labels.numpy(), schema)


class _Items(list[Any]):
    collate_fn: Any = None


def _attribute(dataset: Any, name: str) -> Any:
    """One with a value for each example, which torch's own wrappers do not pass on."""
    if (own := getattr(dataset, name, None)) is not None and not callable(own):
        return own
    if isinstance(dataset, Subset) and (whole := _attribute(dataset.dataset, name)) is not None:
        return np.asarray(whole)[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [_attribute(part, name) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    return None


def _as_array(label: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(label if isinstance(label, str) else torch.as_tensor(label).cpu())
    if array.size == 1:
        return np.asarray(array.item())
    narrow = array.astype(np.int16)  # masks are large, and their values small
    return narrow if (narrow == array).all() else array


def _in_words(form: tuple[int, ...] | str) -> str:
    return f"of shape {list(form)}" if isinstance(form, tuple) else f"that are {form}"


@cached_for_call
def _made_by(function: str) -> Any:
    make = import_object(function)
    try:
        # Every worker makes its own copy, and a random split must come out the same in each.
        with seeded_globals(0):
            return make()
    except Exception as error:
        raise InputError(f"{function} failed: {type(error).__name__}: {error}") from error
