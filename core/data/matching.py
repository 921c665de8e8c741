"""Finding an earlier model's inputs and outputs in a later schema, by their names."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.header import key_of
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.text import list_names

OTHER = None
"""Stands for the input of all the values that are not among a column's categories."""
_OF_MEANING = {
    *("shape", "mean", "std", "channels_last", "bound", "resizing", "pixel_bits"),
    *("target_mean", "target_std"),
}


@dataclass(frozen=True)
class Places:
    """The inputs, or the outputs, of two models."""

    before: Sequence[Hashable]
    after: Sequence[Hashable]

    def __bool__(self) -> bool:
        """Whether anything has changed."""
        return self.before != self.after

    @property
    def kept(self) -> tuple[list[int], list[int]]:
        """Where those that both have lie in the earlier model, and where in the later."""
        old = {name: place for place, name in enumerate(self.before)}
        new = [place for place, name in enumerate(self.after) if name in old]
        return [old[self.after[place]] for place in new], new

    @property
    def added(self) -> list[int]:
        return sorted({*range(len(self.after))}.difference(self.kept[1]))


@dataclass(frozen=True)
class Match:
    old: Schema
    new: Schema
    inputs: Places
    """Only a table's have names."""
    outputs: Places

    @classmethod
    def of(cls, old: Schema, new: Schema) -> Self:
        inputs = Places(*([*_inputs_of(one.columns)] for one in (old, new)))
        return cls(old, new, inputs, Places(old.classes or [], new.classes or []))

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def new_classes(self) -> list[str]:
        return [str(self.outputs.after[place]) for place in self.outputs.added]

    @property
    def new_categories(self) -> dict[str, list[str]]:
        known = {key_of(one.name): one.categories or [] for one in self.old.columns}
        new = {
            one.name: [name for name in one.categories or [] if name not in before]
            for one in self.new.columns
            if (before := known.get(key_of(one.name)))
        }
        return {column: names for column, names in new.items() if names}

    @property
    def new_columns(self) -> list[str]:
        known = {key_of(one.name) for one in self.old.columns}
        return [one.name for one in self.new.columns if key_of(one.name) not in known]

    def news(self) -> list[str]:
        """In words, what only the later schema has."""
        parts = {"the class": self.new_classes, "the column": self.new_columns}
        parts |= {f"{column} =": names for column, names in self.new_categories.items()}
        return [f"{what} {list_names(names)}" for what, names in parts.items() if names]

    def scaling(self) -> dict[str, Any]:
        """The earlier schema's, and for a table's new inputs the later one's."""
        scaling, (old, new) = self.old.scaling, self.inputs.kept
        for name in ("mean", "std") if self.inputs else ():
            values = np.resize(getattr(self.new, name), len(self.inputs.after))
            values[new] = np.resize(scaling[name], len(self.inputs.before))[old]
            scaling[name] = values.tolist()
        return scaling

    def as_seen_before(self, table: NDArray[Any]) -> NDArray[Any]:
        """Rows under the later schema, with each new category counted as "other" too."""
        table, names = table.copy(), [*_inputs_of(self.new.columns)]
        for place in self.inputs.added:
            if (other := (names[place][0], OTHER)) in names and other != names[place]:
                table[:, names.index(other)] += table[:, place]
        return table

    def other_purposes(self) -> Iterator[str]:
        """Why the earlier model is of no use for the later data, each as a fact of its run."""
        old, new = self.old, self.new
        if (old.kind, type(old.task)) != (new.kind, type(new.task)):
            yield f"was on {old.kind} data ({old.task}), not {new.kind} data ({new.task})"
            return
        if old.labels_as_given != new.labels_as_given:
            yield "scaled its targets for another kind of loss; see train.loss"
        if [*map(key_of, old.targets or [])] != [*map(key_of, new.targets or [])]:
            yield f"predicted {list_names(old.targets or ['one number'])}; see data.label"
        now = {key_of(one.name) for one in new.columns}
        if lost := [one.name for one in old.columns if key_of(one.name) not in now]:
            yield f"had the input {list_names(lost)}, which is none here; see data.keep"

    def misfits(self) -> list[str]:
        """The same, or else that the later schema prepares examples in another way."""
        if purposes := [*self.other_purposes()]:
            return purposes
        fields = _OF_MEANING - {"shape"} if self.old.columns else _OF_MEANING
        wanted = self.old.model_dump(include=fields) | self.scaling()
        given = self.new.model_dump(include=fields)
        differing = [name for name in sorted(fields) if not _same(wanted[name], given[name])]
        now = {key_of(one.name): one for one in self.new.columns}
        differing += [
            one.name for one in self.old.columns if _form(one) != _form(now[key_of(one.name)])
        ]
        return [f"prepared its data otherwise, in {list_names(differing)}"] * bool(differing)


def _inputs_of(columns: Sequence[Column]) -> Iterator[tuple[str, str | int | None]]:
    for column in columns:
        names = column.categories
        parts = range(column.width) if names is None else [*names, *[OTHER] * column.other]
        yield from ((key_of(column.name), part) for part in parts)


def _form(column: Column) -> object:
    return column.categories is None, column.periods


def _same(one: Any, other: Any) -> bool:
    if {type(one), type(other)} <= {list, float} and np.shape(one) == np.shape(other):
        return bool(np.allclose(one, other, rtol=1e-9, atol=1e-12))
    return bool(one == other)
