"""Checks of a site's data against what the server has seen. They send nothing anywhere."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.coarse import (
    Values,
    rounded_moments,
    rounded_range,
    significant,
    trimmed,
)
from fedthorn.core.data.examples import Examples, groups_of
from fedthorn.core.data.schema import Column, Profile, Schema
from fedthorn.core.data.sources import Rows
from fedthorn.core.data.units import Conversion, conversion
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


@dataclass(frozen=True)
class Finding:
    text: str
    serious: bool
    """True for what is probably a mistake, and false for what an honest site may well have."""
    column: str | None = None
    other_unit: bool = False
    """Whether the column is evidently in another unit than the server's."""


@dataclass(frozen=True)
class Remark:
    """What one column shows by itself."""

    text: str
    serious: bool = False
    far: bool = False
    """Whether the column as a whole lies away from the server's."""
    unit: Conversion | None = None


def profiled(sets: Sequence[Examples]) -> list[Column]:
    """The schema's columns, with how the numbers in these sets are spread."""
    schema, sets = sets[0].schema, [one.thinned(SAMPLED_ROWS) for one in sets]
    if not schema.columns:
        return []
    table, groups = np.concatenate([one.stored_inputs().numpy() for one in sets]), groups_of(sets)
    profiles = {
        column.name: _profile(values[given], None if groups is None else groups[given])
        for column, values, given in _numeric(schema, table)
    }
    return [one.model_copy(update={"profile": profiles.get(one.name)}) for one in schema.columns]


def check_inputs(examples: Examples, origin: str, columns: Sequence[Column] = ()) -> list[Finding]:
    """`columns` take the place of the schema's own, with other profiles."""
    if not (examples.schema.columns and len(examples)):
        return []
    schema = examples.schema.model_copy(update={"columns": columns or examples.schema.columns})
    table = examples.thinned(SAMPLED_ROWS).stored_inputs().numpy()
    remarks = {
        column.name: remark
        for column, values, given in _numeric(schema, table)
        if column.profile and (remark := _check_column(column.name, values[given], column.profile))
    }
    # Where other columns are far off too, a small factor is more likely the people's own.
    unlike = any(one.far and not (one.unit and one.unit.evident) for one in remarks.values())
    return [
        Finding(
            f"{origin}, column {name!r}: {one.text}",
            one.serious,
            name,
            other_unit=bool(one.unit and one.unit.evident and (one.unit.certain or not unlike)),
        )
        for name, one in (remarks | _mostly_other(schema, table)).items()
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


def _last_inputs(schema: Schema, table: NDArray[Any]) -> Iterator[tuple[Column, NDArray[Any]]]:
    """A column's number, or the 0 or 1 of its last category."""
    places = np.cumsum([column.width for column in schema.columns]) - 1
    return zip(schema.columns, (table[:, place] for place in places), strict=True)


def _numeric(
    schema: Schema, table: NDArray[Any]
) -> Iterator[tuple[Column, Values, NDArray[np.bool_]]]:
    """Each column of numbers, and which of its values are not means that were filled in."""
    for column, values in _last_inputs(schema, table):
        if column.categories is None and column.periods is None:
            filled = (values == np.float32(column.mean)) & schema.fill_missing
            yield column, values.astype(np.float64), ~filled | filled.all()


def _mostly_other(schema: Schema, table: NDArray[Any]) -> dict[str, Remark]:
    text = "most values are none of the federation's categories, and all count as one, 'other'"
    return {
        column.name: Remark(text)
        for column, flags in _last_inputs(schema, table)
        if column.other and flags.mean() > 0.5
    }


def _profile(values: Values, groups: Rows | None) -> Profile | None:
    if len(values if groups is None else np.unique(groups)) < FEW:
        return None
    values = trimmed(values, groups)
    sizes = np.sort(np.abs(values[values != 0])) if values.any() else np.zeros(1)
    mean, std = rounded_moments(values.mean(), values.std())
    low, high = rounded_range(float(values.min()), float(values.max()), std)
    median = (sizes[(len(sizes) - 1) // 2] + sizes[len(sizes) // 2]) / 2
    small, typical = significant(sizes[len(sizes) // 50], 1), significant(median, 2)
    return Profile(low=low, high=high, mean=mean, std=std, small=small, typical=typical)


def _check_column(name: str, values: Values, server: Profile) -> Remark | None:
    if server.low == server.high:
        return _check_constant(values, server.low)
    span, usual = server.high - server.low, f"the server's {server.low:.4g} to {server.high:.4g}"
    median, sizes = float(np.median(values)), np.sort(np.abs(values[values != 0]))
    distance = abs(median - server.mean) / server.std
    typical, many = sizes[len(sizes) // 2] if len(sizes) else 0.0, len(values) >= FEW
    outside = not server.low - server.std / 4 <= median <= server.high + server.std / 4
    too_far = outside and distance > (FAR if many else FAR_FOR_FEW)
    # A column that is mostly 0 shows its unit only in the rest.
    too_large = len(sizes) >= FEW and typical > 2 * max(-server.low, server.high)
    upper = sizes[-len(sizes) // 10] if len(sizes) >= FEW and np.ptp(values) else np.inf
    small = upper < server.typical / OTHER_SCALE
    too_small = small and upper < server.small / 2 and (upper < server.low or server.low <= 0)

    if len(sizes) == 0 and many:
        text = (
            f"every value is 0, against {usual}; if that stands for unknown, leave the cells empty"
        )
        return Remark(text) if distance > SHIFTED else None
    far, unusual = too_far or too_large, many and (distance > SHIFTED or small)
    doubtful = len(sizes) and (far or unusual)
    unit = conversion(name, values, server, beyond=far or too_small) if doubtful else None
    if far or (unit and (unit.evident or too_small)):
        cause = "the values lie far from the server's, and no single factor explains it"
        cause = f"this looks like another unit, {unit.text}" if unit else cause
        text = f"{cause}: its median is {median:.4g}, against {usual}"
        return Remark(text, serious=True, far=True, unit=unit)
    if wild := np.count_nonzero(
        np.abs(values - values.clip(server.low, server.high)) > WILD * span
    ):
        return Remark(f"{wild:,} of {len(values):,} values lie far outside {usual}")
    if unusual:
        text = (
            f"its median of {median:.4g} is unusual beside {usual}, as an honest difference can be"
        )
        return Remark(text, far=True)
    return None


def _check_constant(values: Values, constant: float) -> Remark | None:
    """Such a column is not scaled, so the model gets its differences as they are."""
    if not (count := np.count_nonzero(values != constant)):
        return None
    text = (
        f"the server's data has only {constant:.4g} here, a row or two aside, so it cannot scale "
        f"the {count:,} other values; give the server examples that vary, or drop the column "
        "with data.ignore"
    )
    return Remark(text, serious=bool(np.abs(values - constant).max() > WILD))
