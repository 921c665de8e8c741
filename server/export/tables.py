"""A table enters as its columns: numbers as float32, and categories and dates as text."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.seeds import numpy_generator
from fedthorn.server.export.categories import flags_and_gaps
from fedthorn.server.export.dates import date_inputs, days_and_gaps
from fedthorn.server.export.entrance import Entrance, Probe
from fedthorn.server.export.graph import BATCH, Graph, Value, side_by_side
from fedthorn.server.export.markdown import literal, literals

PROBED_ROWS = (64, 1)
MOST_DAYS = 300_000
"""Made-up dates stay this near to 1970, so that their years have four digits."""
ORDERS = {
    True: "is 3 April",
    False: "is 4 March",
    None: "is refused, unless another date of its column and batch shows the order",
}


@dataclass(frozen=True)
class Table(Entrance):
    schema: Schema
    day_first: bool | None = None

    @property
    def inputs(self) -> dict[str, str]:
        return {column.name: self._meaning(column) for column in self.schema.columns}

    @property
    def notes(self) -> list[str]:
        columns, bound = self.schema.columns, self.schema.bound
        filled = "counts as the server's mean, or as no category"
        gap = filled if self.schema.fill_missing else "is refused"
        notes = [
            "Each input has one value for each row. A gap is NaN among numbers, and an empty text "
            f"or `NA` among texts. It {gap}. A row that is refused stops the runtime, with an "
            "error that names the column and the row.",
            "Unlike `fedthorn predict`, the file does not notice numbers in another unit."
            + (f" It cuts numbers and dates off at {bound:g} deviations." if bound else ""),
        ]
        if any(column.categories for column in columns):
            notes.append("Categories match whatever their letter case and spacing.")
        if any(column.periods is not None for column in columns):
            notes.append(
                "Dates are written as `2025-12-31`, `2025-12-31T23:59:00+01:00`, or in any other "
                f"way that `fedthorn predict` reads. `03/04/2025` {ORDERS[self.day_first]}."
            )
        return notes

    def build(self, graph: Graph) -> list[Value]:
        parts = []
        for column in self.schema.columns:
            is_number = column.categories is None and column.periods is None
            given = graph.input(column.name, np.float32 if is_number else object, [BATCH])
            values, gaps = self._values_and_gaps(column, given)
            if not self.schema.fill_missing:
                values += gaps.refused(f"the column {column.name!r} has a gap").new_axis()
            parts.append(values.cast(np.float32))
        return [side_by_side(parts)]

    def probes(self) -> list[Probe]:
        schema, generator, probes = self.schema, numpy_generator(0, "export"), []
        for rows in PROBED_ROWS:
            feed = {one.name: self._made_up(one, rows, generator) for one in schema.columns}
            probes.append(Probe(feed, open_to_predict(feed, schema).inputs(schema)))
        return probes

    def _values_and_gaps(self, column: Column, given: Value) -> tuple[Value, Value]:
        """As `RawTable._values_of`, with a row of inputs for each value."""
        of_column = f"the column {column.name!r} has"
        if column.categories is not None:
            flags, gaps = flags_and_gaps(given, column.categories)
            unknown = ~flags.any(1) & ~gaps
            if column.other:
                return side_by_side([flags, unknown.new_axis()]).cast(), gaps
            fault = unknown.refused(f"{of_column} a value that is not among its categories")
            return flags.cast() + fault.new_axis(), gaps
        if column.periods is not None:
            days, gaps = days_and_gaps(given, self.day_first, column.name)
            return date_inputs(days, gaps, column.periods, column.mean), gaps
        gaps, fault = given.then("IsNaN"), given.then("IsInf").refused(f"{of_column} an infinity")
        return (gaps.choose(column.mean, given.cast()) + fault).new_axis(), gaps

    def _made_up(self, column: Column, rows: int, generator: np.random.Generator) -> NDArray[Any]:
        gaps = (generator.random(rows) < 0.1) & self.schema.fill_missing
        if column.categories is not None:
            names = [*column.categories, *["a value that nobody has"] * column.other]
            return np.where(gaps, "", generator.choice(np.array(names, object), rows))
        numbers = generator.normal(*self._scaling(column), rows)
        if column.periods is None:
            return np.where(gaps, np.nan, numbers).astype(np.float32)
        seconds = numbers.clip(-MOST_DAYS, MOST_DAYS) * 86_400
        return np.where(gaps, "", seconds.astype("datetime64[s]").astype(str)).astype(object)

    def _scaling(self, column: Column) -> tuple[float, float]:
        """The mean and the deviation of its first input."""
        columns, shape = self.schema.columns, self.schema.shape
        start = [0, *accumulate(one.width for one in columns)][columns.index(column)]
        mean, std = (np.broadcast_to(one, shape) for one in (self.schema.mean, self.schema.std))
        return mean[start], std[start]

    def _meaning(self, column: Column) -> str:
        if column.categories is not None:
            unknown = "counts as other" if column.other else "is refused"
            return f"One of {literals(column.categories)}. Any other value {unknown}"
        if column.periods is not None:
            return "A date or a time"
        mean, std = self._scaling(column)
        unit = f" in {literal(column.unit)}" * bool(column.unit)
        unit = ", as 0.12 for 12%" if column.unit == "%" else unit
        return f"A number{unit}. The server's have a mean of {mean:zg} and a deviation of {std:g}"
