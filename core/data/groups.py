"""Groups: the patient, or the like, that several examples come from."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedthorn.core.data import digests
from fedthorn.core.data.cells import Cells, folded
from fedthorn.core.data.header import key_of
from fedthorn.core.data.people import holds_names, is_a_person, numbers_people, words_of
from fedthorn.core.data.sources import Rows
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError
from fedthorn.core.text import list_names

GROUPS = "groups"
"""The array, or the Dataset's attribute, that is looked for."""
FEWEST_REPEATED = 30
"""An id with fewer values that repeat, as a ward's has, is an ordinary category."""

STRAY_REPEATS = 5
"""Fewer repeats among ids that are nearly all different are slips."""
SERIAL = re.compile(r"(\D*)\d{3,}")
FEWEST_ALIKE = 3
"""So many columns of numbers must show that rows are alike."""


class UnclearGroup(InputError):
    """Only the scenario can say what the groups are."""


@dataclass(frozen=True)
class Candidate:
    """A column that looks as if it named groups."""

    name: str
    repeated: int
    """How many of its values come more than once in a file."""
    of_people: bool
    """Whether its heading says that it numbers people."""


def candidates(files: Sequence[TableFile], passed_over: Collection[str]) -> list[Candidate]:
    """The most repeated first. Ids may begin anew in each file, so only repeats in one count."""
    names = {key_of(name): name for file in files for name in file.names if name}
    found = []
    for name in (names[key] for key in sorted(names.keys() - map(key_of, passed_over))):
        with suppress(InputError):  # a column that cannot be read is refused as an input
            found.append(_candidate(name, [file.column(name) for file in files if file.has(name)]))
    return sorted(filter(None, found), key=lambda one: -one.repeated)


def _candidate(name: str, parts: Sequence[Cells]) -> Candidate | None:
    is_id = words_of(name)[-1:] == ["id"] or numbers_people(name) or is_a_person(name)
    if not (is_id or holds_names(name, max(parts, key=len))):
        return None
    counts = np.concatenate([cells.counts() for cells in parts])
    if not (counts > 1).any():
        return None
    values = len({value for cells in parts for value in cells.names()})
    repeated = min(values, int((counts > 1).sum()))  # each file may have the same few wards
    nearly_unique = values >= FEWEST_REPEATED and 2 * len(counts) > counts.sum()
    few_people = numbers_people(name) and values > len(parts)
    likely = repeated >= FEWEST_REPEATED or nearly_unique or few_people
    return Candidate(name, repeated, numbers_people(name)) if likely else None


def chosen(found: Sequence[Candidate], ignored: Collection[str]) -> str | None:
    """A column that is ignored gives way to others, unless it numbers people."""
    skipped = set(map(key_of, ignored))
    wanted = [one for one in found if one.of_people or key_of(one.name) not in skipped]
    clear = [one.name for one in wanted if one.of_people or one.repeated >= FEWEST_REPEATED]
    clear = clear or [one.name for one in found if one.repeated >= FEWEST_REPEATED]
    if len(clear) > 1:
        raise UnclearGroup(
            f"data.group: the columns {list_names([*map(repr, clear)])} each look like a patient "
            "or another group of rows; in the scenario, name the one whose rows must stay "
            "together, or list in data.keep those that are ordinary inputs"
        )
    return next(iter(clear or [one.name for one in wanted if one.repeated >= STRAY_REPEATS]), None)


def unnamed_group(file: TableFile, passed_over: Collection[str]) -> str | None:
    """A column of text that acts as a patient's id would, whatever its heading and its script.

    Many of its values repeat. They are serial numbers, as `P017` is, or the rows of each are alike
    in most columns of numbers.
    """
    skipped, texts, numbers = set(map(key_of, passed_over)), {}, []
    for place, name in enumerate(file.names):
        if key_of(name) in skipped:
            continue
        with suppress(InputError):
            if (cells := file.column_at(place)).holds_dates:
                continue
            if cells.holds_quantities:
                numbers.append(cells.numbers(allow_missing=True))
            elif (cells.counts() > 1).sum() >= FEWEST_REPEATED:
                serials = [SERIAL.fullmatch(value) for value in cells.names()]
                if all(serials) and len({one[1] for one in serials if one}) == 1:
                    return name
                texts[name] = cells.distinct()[1]
    for name, owners in texts.items() if len(numbers) >= FEWEST_ALIKE else ():
        if np.median([_share_explained(one, owners) for one in numbers]) > 0.5:
            return name
    return None


def _share_explained(values: NDArray[np.float64], owners: Rows) -> float:
    """Of their variance, by the owners' means: the intraclass correlation."""
    values, owners = values[known := ~np.isnan(values)], owners[known]
    sizes = np.bincount(owners)
    if not (freedom := len(values) - np.count_nonzero(sizes)) or not np.ptp(values):
        return 0.0
    means = np.bincount(owners, values) / sizes.clip(min=1)
    return float(1 - np.square(values - means[owners]).sum() / freedom / values.var(ddof=1))


def group_cells(values: Any, rows: int, origin: str) -> Cells:
    """From a list, an array or a tensor."""
    names = np.asarray(values).squeeze()
    if names.ndim > 1 or names.size != rows:
        raise InputError(f"{origin} must name a group for each of the {rows:,} examples")
    texts = ["" if name is None else str(name) for name in names.ravel().tolist()]
    return Cells(pa.array(texts), lambda row: f"{origin}[{row}]")


def group_numbers(cells: Cells, pattern: str | None) -> Rows:
    """A name has the same number in every file. `007` is `7`, as a spreadsheet may save it."""
    if (gaps := cells.missing()).any():
        raise InputError(
            f"{cells.where(int(gaps.argmax()))} is empty, but each row needs its group "
            f"({gaps.sum():,} lack one); fill it in, or list the column in data.keep if it "
            "names no group"
        )
    texts, places = cells.distinct()
    numbers = np.empty(len(texts), np.uint64)
    for place, text in enumerate(texts):
        if (name := _part(text, pattern) if pattern else text) is None:
            where = cells.where(int((places == place).argmax()))
            raise InputError(f"{where}: data.group_pattern {pattern!r} is not in {text[:80]!r}")
        numbers[place] = digests.of_item(folded(name).lstrip("0"))
    return numbers.view(np.int64).take(places)


def _part(text: str, pattern: str) -> str | None:
    """The match, or what its first brackets hold. A file's name is tried before its path."""
    match = re.search(pattern, text.rpartition("/")[2]) or re.search(pattern, text)
    return match and (match[1] if match.re.groups else match[0])
