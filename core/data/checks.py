"""Checks of a site's data against what the server has seen. They send nothing anywhere."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Column, Profile, Schema
from fedthorn.core.data.sources import CPU
from fedthorn.core.errors import InputError
from fedthorn.core.log import NOTE, log
from fedthorn.core.text import list_names

MOST_SHOWN = 20
SAMPLED_ROWS = 20_000
"""Medians are taken on at most this many rows of a set."""
FEW = 10
"""Fewer values than this say little of a column's scale."""
FAR, FAR_FOR_FEW, SHIFTED = 4, 10, 2
"""How many of the server's standard deviations from its mean a site's median may lie."""
OTHER_SCALE = 5
"""Values that are typically this many times smaller than the server's have another scale."""
WILD = 10
"""A value is wild if it lies this many times the server's whole range beyond that range."""

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Finding:
    text: str
    serious: bool
    """True for what is probably a mistake, and false for what an honest site may well have."""
    column: str | None = None
    other_unit: bool = False
    """Whether the column is evidently in another unit than the server's."""


def profiled(sets: Sequence[Examples]) -> list[Column]:
    """The schema's columns, with how the numbers in these sets are spread."""
    schema = sets[0].schema
    if not schema.columns:
        return []
    table = np.concatenate([_inputs(examples) for examples in sets])
    profiles = {column.name: _profile(values) for column, values in _numeric(schema, table)}
    return [one.model_copy(update={"profile": profiles.get(one.name)}) for one in schema.columns]


def check_inputs(examples: Examples, origin: str, columns: Sequence[Column] = ()) -> list[Finding]:
    """`columns` take the place of the schema's own, with other profiles."""
    if not (examples.schema.columns and len(examples)):
        return []
    schema = examples.schema.model_copy(update={"columns": columns or examples.schema.columns})
    return [
        Finding(f"{origin}, column {column.name!r}: {finding.text}", finding.serious, column.name)
        for column, values in _numeric(schema, _inputs(examples))
        if column.profile and (finding := _check_column(values, column.profile))
    ]


def check_classes(examples: Examples, origin: str) -> list[Finding]:
    counts = examples.schema.task.class_counts(examples.labels)
    if not (absent := [repr(name) for name, count in counts.items() if not count]):
        return []
    return [Finding(f"{origin}: no example has the class {list_names(absent)}", serious=False)]


def log_findings(findings: Sequence[Finding]) -> None:
    for serious, level in [(True, logging.WARNING), (False, NOTE)]:
        texts = [finding.text for finding in findings if finding.serious == serious]
        more = [f"and {len(texts) - MOST_SHOWN:,} more of that kind"] * (len(texts) > MOST_SHOWN)
        for text in texts[:MOST_SHOWN] + more:
            log.log(level, "%s", text)


def refuse_serious(findings: Sequence[Finding]) -> None:
    if count := sum(finding.serious for finding in findings):
        raise InputError(f"the data is probably wrong in {count} of its columns; see above")


def refuse_other_units(findings: Sequence[Finding]) -> None:
    if columns := [repr(finding.column) for finding in findings if finding.other_unit]:
        raise InputError(
            f"the values of {list_names(columns)} are evidently in another unit than the "
            "federation's; convert them, or pass --ignore-checks if they are right"
        )


def _inputs(examples: Examples) -> NDArray[np.float32]:
    """As they were read, before any scaling."""
    rows = examples.rows[:: -(-len(examples) // SAMPLED_ROWS)]
    return np.asarray(examples.source.take(rows, CPU))


def _numeric(schema: Schema, table: NDArray[Any]) -> Iterator[tuple[Column, Values]]:
    """Each column of numbers that has any, without the means that were filled in for gaps."""
    place = 0
    for column in schema.columns:
        values, place = table[:, place], place + column.width
        if schema.fill_missing and (given := values != np.float32(column.mean)).any():
            values = values[given]
        if column.categories is None:
            yield column, values.astype(np.float64)


def _profile(values: Values) -> Profile | None:
    if len(values) < FEW:
        return None
    sizes = np.sort(np.abs(values[values != 0])) if values.any() else np.zeros(1)
    small, typical = sizes[len(sizes) // 50], sizes[len(sizes) // 2]
    figures = [values.min(), values.max(), values.mean(), values.std(), small, typical]
    return Profile.parse(dict(zip(Profile.model_fields, map(float, figures), strict=True)))


def _check_column(values: Values, server: Profile) -> Finding | None:
    if server.low == server.high:
        return _check_constant(values, server.low)
    span, usual = server.high - server.low, f"the server's {server.low:.4g} to {server.high:.4g}"
    median, sizes = float(np.median(values)), np.sort(np.abs(values[values != 0]))
    distance = abs(median - server.mean) / server.std
    typical = sizes[len(sizes) // 2] if len(sizes) else 0.0
    factor, varies = typical / server.typical, values.min() < values.max()

    outside = not server.low - server.std / 4 <= median <= server.high + server.std / 4
    too_far = outside and distance > (FAR if len(values) >= FEW else FAR_FOR_FEW)
    # A column that is mostly 0 shows its unit only in the rest.
    too_large = len(sizes) >= FEW and typical > 2 * max(-server.low, server.high)
    upper = sizes[-len(sizes) // 10] if len(sizes) >= FEW and varies else np.inf
    small = upper < server.typical / OTHER_SCALE
    too_small = small and upper < server.small / 2 and (upper < server.low or server.low <= 0)
    if len(sizes) == 0 and len(values) >= FEW:
        text = (
            f"every value is 0, against {usual}; if that stands for unknown, leave the cells empty"
        )
        return Finding(text, serious=False) if distance > SHIFTED else None
    if too_far or too_large or too_small:
        return Finding(
            f"{_cause(values, factor, server)}: its median is {median:.4g}, against {usual}", True
        )
    if wild := np.count_nonzero(
        np.abs(values - values.clip(server.low, server.high)) > WILD * span
    ):
        return Finding(f"{wild:,} of {len(values):,} values lie far outside {usual}", serious=False)
    if len(values) >= FEW and (distance > SHIFTED or small):
        text = (
            f"its median of {median:.4g} is unusual beside {usual}, as an honest difference can be"
        )
        return Finding(text, serious=False)
    return None


def _check_constant(values: Values, constant: float) -> Finding | None:
    """Such a column is not scaled, so the model gets its differences as they are."""
    if not (count := np.count_nonzero(values != constant)):
        return None
    text = (
        f"the server's data has only {constant:.4g} here, so it cannot scale the {count:,} other "
        "values; give the server examples that vary, or drop the column with data.ignore"
    )
    return Finding(text, serious=bool(np.abs(values - constant).max() > WILD))


def _cause(values: Values, factor: float, server: Profile) -> str:
    """One factor that brings nearly all values into the server's range points to a unit."""
    margin = (server.high - server.low) / 4
    rescaled = values / (factor or 1)
    if np.mean((rescaled > server.low - margin) & (rescaled < server.high + margin)) < 0.9:
        return "the values lie far from the server's, and no single factor explains it"
    times = float(f"{max(factor, 1 / factor):.2g}")
    way = "large" if factor > 1 else "small"
    return f"this looks like another unit, with values about {times:,g} times too {way}"
