"""A table enters as its columns: numbers as float32, and categories and dates as text."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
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
            "Each input has one value for each row. A gap is NaN among numbers, and an empty text, "
            f"`NA` or `None` among texts. It {gap}. A row that is refused stops the runtime, with "
            "an error that names the column and the row.",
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
        for are_numbers, columns in groupby(self.schema.columns, _holds_numbers):
            if are_numbers:
                parts.append(self._numbers(graph, [*columns]))
            else:
                parts += (self._texts(graph, column) for column in columns)
        return [side_by_side([part.cast(np.float32) for part in parts])]

    def probes(self) -> list[Probe]:
        schema, generator, probes = self.schema, numpy_generator(0, "export"), []
        for rows in PROBED_ROWS:
            feed = {one.name: self._made_up(one, rows, generator) for one in schema.columns}
            probes.append(Probe(feed, open_to_predict(feed, schema).inputs(schema)))
        return probes

    def _numbers(self, graph: Graph, columns: list[Column]) -> Value:
        """Taken together, or a file with thousands of them would be slow to load."""
        given = [graph.input(column.name, np.float32, [BATCH]) for column in columns]
        numbers = side_by_side([one.new_axis() for one in given]).cast()
        gaps, fills = numbers.then("IsNaN"), self.schema.fill_missing
        fault = "an infinity" if fills else "a gap or an infinity"
        faults = numbers.then("IsInf") | (gaps & (not fills))
        zero = faults.refused(*(f"the column {one.name!r} has {fault}" for one in columns))
        return gaps.choose([column.mean for column in columns], numbers) + zero

    def _texts(self, graph: Graph, column: Column) -> Value:
        given, has = graph.input(column.name, object, [BATCH]), f"the column {column.name!r} has"
        if column.categories is None:
            days, gaps = days_and_gaps(given, self.day_first, column.name)
            values = date_inputs(days, gaps, column.periods or [], column.mean)
        else:
            flags, gaps = flags_and_gaps(given, column.categories)
            unknown = ~flags.any(1) & ~gaps
            values = side_by_side([flags, unknown.new_axis()] if column.other else [flags]).cast()
            if not column.other:
                values += unknown.refused(f"{has} a value that is not among its categories")
        return values if self.schema.fill_missing else values + gaps.refused(f"{has} a gap")

    def _made_up(self, column: Column, rows: int, generator: np.random.Generator) -> NDArray[Any]:
        gaps = (generator.random(rows) < 0.1) & self.schema.fill_missing
        if column.categories is not None:
            names = [*column.categories, *["a value that nobody has"] * column.other]
            return np.where(gaps, "", generator.choice(np.array(names, object), rows))
        numbers = generator.normal(*self._scalings[column.name], rows)
        if column.periods is None:
            return np.where(gaps, np.nan, numbers).astype(np.float32)
        seconds = numbers.clip(-MOST_DAYS, MOST_DAYS) * 86_400
        return np.where(gaps, "", seconds.astype("datetime64[s]").astype(str)).astype(object)

    @cached_property
    def _scalings(self) -> dict[str, tuple[float, float]]:
        """By column, the mean and the deviation of its first input."""
        columns, shape = self.schema.columns, self.schema.shape
        starts = accumulate((one.width for one in columns[:-1]), initial=0)
        mean, std = (np.broadcast_to(one, shape) for one in (self.schema.mean, self.schema.std))
        return {one.name: (mean[n], std[n]) for one, n in zip(columns, starts, strict=True)}

    def _meaning(self, column: Column) -> str:
        if column.categories is not None:
            unknown = "counts as other" if column.other else "is refused"
            return f"One of {literals(column.categories)}. Any other value {unknown}"
        if column.periods is not None:
            return "A date or a time"
        mean, std = self._scalings[column.name]
        unit = f" in {literal(column.unit)}" * bool(column.unit)
        unit = ", as 0.12 for 12%" if column.unit == "%" else unit
        return f"A number{unit}. The server's have a mean of {mean:zg} and a deviation of {std:g}"


def _holds_numbers(column: Column) -> bool:
    return column.categories is None and column.periods is None
