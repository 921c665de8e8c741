"""Columns that only number the rows. In a table that is sorted by its label they give it away."""

import re

import numpy as np

from fedthorn.core.data.cells import Cells
from fedthorn.core.log import log

ROW_NAMES = re.compile(r"|Unnamed: \d+|__index_level_\d+__|\.\.\.1")
"""The headings under which R, pandas and readr save a table's row names."""
LIKE_AN_ID = re.compile(r"(?i)(.*[\W_]|)(id|index|idx|row|no|nr|mrn|key)\.?|(?-i:.*[a-z]I[dD]|X)")
FEWEST_ROWS = 50
"""In fewer rows, a true measurement may well never repeat."""


def is_row_names(name: str, cells: Cells, place: int) -> bool:
    if not ROW_NAMES.fullmatch(name):
        return False
    return bool(name) or (place == 0 and len(cells.names()) == len(cells))


def is_identifier(name: str, cells: Cells) -> bool:
    """Whether a column of numbers is to be left out. Either way, a doubt is warned of."""
    numbers = cells.numbers(allow_missing=True)
    first = numbers[:FEWEST_ROWS]
    if len(numbers) < FEWEST_ROWS or (first % 1).any() or len(set(first.tolist())) < FEWEST_ROWS:
        return False
    if (numbers % 1).any() or len(np.unique(numbers)) < len(numbers):
        return False
    column = f"the column {name!r}"
    if LIKE_AN_ID.fullmatch(name) or np.ptp(numbers) == len(numbers) - 1:
        log.warning(
            "%s only numbers the rows, so it is no input; data.keep can make it one", column
        )
        return True
    if len(set(np.sign(np.diff(numbers)))) == 1:
        log.warning(
            "%s follows the order of the rows; if it is an id, add it to data.ignore", column
        )
    return False
