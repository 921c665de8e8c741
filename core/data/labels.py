"""Labels as a reader hands them over: a column of values, or an array for each example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedthorn.core.data.cells import Cells
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError


@dataclass(frozen=True)
class LabelArrays:
    values: NDArray[Any]
    where: Callable[[int], str]
    """Names an example's labels, for a message."""
    names: Sequence[str] = ()

    def refuse(self, bad: NDArray[np.bool_], complaint: str) -> None:
        if bad.any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            raise InputError(f"{self.where(int(place[0]))} holds {self.values[place]}, {complaint}")


class Labelled(Protocol):
    """Some data. Each method raises an `InputError` if its labels have the other form."""

    def given_labels(self) -> Cells: ...

    def label_arrays(self, schema: Schema) -> LabelArrays: ...


def labels_of_array(
    values: NDArray[Any], where: Callable[[int], str], names: Sequence[str] = ()
) -> Cells | LabelArrays:
    if values.size == len(values):
        return Cells(pa.array(values.ravel()), where, from_tensors=True)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{where(0)} must be one label, or an array of numbers")
    return LabelArrays(values, where, names)
