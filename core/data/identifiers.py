"""Columns that only say which row or person it is. A model would learn the labels from them."""

import re

import numpy as np

from fedthorn.core.data.cells import MOST_CODES, Cells
from fedthorn.core.data.people import holds_names, numbers_people
from fedthorn.core.errors import InputError

ROW_NAMES = re.compile(r"|Unnamed: \d+|__index_level_\d+__|\.\.\.1")
"""The headings under which R, pandas and readr save a table's row names."""
LIKE_AN_ID = re.compile(r"(?i)(.*[\W_]|)(id|index|idx|row|no|nr|mrn|key)\.?|(?-i:.*[a-z]I[dD]|X)")
FEWEST_ROWS = 50
"""In fewer rows, a true measurement may well never repeat."""


def is_row_names(name: str, cells: Cells, place: int) -> bool:
    if not ROW_NAMES.fullmatch(name):
        return False
    return bool(name) or (place == 0 and len(cells.names()) == len(cells))


def why_no_input(name: str, cells: Cells, labels: Cells | None) -> str | None:
    """What a column does, if it is to be left out."""
    if holds_names(name, cells):
        return "holds people's names"
    if numbers_people(name):
        return "only says whose each row is"
    if cells.holds_dates or not cells.holds_quantities or not _never_repeats(cells):
        return None
    numbers = cells.numbers()
    if LIKE_AN_ID.fullmatch(name) or np.ptp(numbers) == len(numbers) - 1:
        return "only numbers the rows"
    if len(set(np.sign(np.diff(numbers)))) == 1 and labels and _comes_in_blocks(labels):
        raise InputError(
            f"{cells.where(0)} begins whole numbers that follow the order of the rows, as the "
            "labels do; name the column in data.ignore if it is an id, or else in data.keep"
        )
    return None


def _never_repeats(cells: Cells) -> bool:
    """Whether it holds many whole numbers, all different."""
    numbers = cells.numbers(allow_missing=True)
    first = numbers[:FEWEST_ROWS]
    if len(numbers) < FEWEST_ROWS or (first % 1).any() or len(set(first.tolist())) < FEWEST_ROWS:
        return False
    return not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers)


def _comes_in_blocks(labels: Cells) -> bool:
    """As in a table that is sorted by its label, or by its site and then its label."""
    texts, places = labels.distinct()
    changes = int(np.count_nonzero(np.diff(places)))
    return 1 < len(texts) <= MOST_CODES and changes <= min(4 * len(texts), len(places) / 25)
