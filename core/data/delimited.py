"""CSV and TSV as columns of text."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedthorn.core.data.habits import matching
from fedthorn.core.data.header import SEARCHED_ROWS, Header
from fedthorn.core.data.table_file import BLANK, TableFile, check_size
from fedthorn.core.errors import InputError


def read_delimited(path: Path, utf8: bytes, expected: Sequence[str]) -> TableFile:
    separator, header, lines_above = max(
        (_header(utf8, one, expected) for one in ",;\t|"),
        key=lambda found: (found[1].matches, len(found[1].names)),
    )
    header.require(path, expected[0])
    names, body = header.names, [row for row in header.below if any(row)]
    if {len(row) for row in body} == {len(names) + 1}:
        if not any(row[-1] for row in body):  # only the rows end in a separator
            names = [*names, ""]
        elif utf8.startswith(b'"') and len({row[0] for row in body}) == len(body):
            names = ["", *names]  # R's write.table gives its row names no cell in the header
    lines = (utf8.count(b"\n") or utf8.count(b"\r")) + (utf8[-1] not in b"\r\n")
    check_size(path, lines, width := len(names))
    if lines <= lines_above:
        raise InputError(f"{path} has no rows")
    if f'{separator} "'.encode() in utf8:  # Arrow takes a quote after a space for text
        utf8 = re.sub(rf'(^|[{separator}\r\n]) *((?:"[^"]*")+)'.encode(), rb"\1\2", utf8)
    blank: list[Any] = []
    misfits: list[Any] = []

    def on_other_width(row: Any) -> str:
        if not misfits:
            (misfits if row.text.strip(BLANK) else blank).append(row)
        return "skip"

    types = dict.fromkeys(map(str, range(width)), pa.string())
    options = pyarrow.csv.ReadOptions(skip_rows=lines_above, column_names=list(types))
    options.block_size = min(1 << 30, max(1 << 20, 2000 * width))
    parsing = pyarrow.csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
    )
    as_text = pyarrow.csv.ConvertOptions(
        column_types=types, check_utf8=False, null_values=[""], strings_can_be_null=True
    )
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(utf8), options, parsing, as_text)
    except pa.ArrowInvalid:  # some row is odd, and only one thread can tell which
        options.use_threads, parsing.invalid_row_handler = False, on_other_width
        table = pyarrow.csv.read_csv(pa.BufferReader(utf8), options, parsing, as_text)
    if misfits:
        row, cells = misfits[0].number - lines_above + header.row, misfits[0].actual_columns
        hint = "; a decimal comma would do that" * (separator == "," and cells > width)
        raise InputError(f"{path}, row {row} has {cells} cells, but the header has {width}{hint}")
    skipped = [row.number - lines_above - 1 for row in blank]
    numbers = np.delete(np.arange(len(table) + len(blank)), skipped) + header.row + 1

    swallowed = rf"[\r\n]([^\r\n{separator}]*[{separator}]){{{min(width - 1 or 1, 100)}}}"
    # Unless each line is a row, a quote that is never closed may have made one cell of many.
    for column in table.columns if lines_above + len(numbers) != lines else ():
        if (open_quote := matching(column, swallowed)).any():
            row = numbers[open_quote.argmax()]
            raise InputError(f"{path}, row {row} opens a quote that takes in other rows")
    return TableFile(path, table.rename_columns(names), numbers, separator).without_margins()


def _header(utf8: bytes, separator: str, expected: Sequence[str]) -> tuple[str, Header, int]:
    """Also gives the number of the line on which the header ends."""
    lines = TextIOWrapper(BytesIO(utf8), "utf-8", newline="")
    reader, rows, ends = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], [0]
    with suppress(csv.Error):  # read by the wrong separator, a wide row is one huge cell
        for row in islice(reader, SEARCHED_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    return separator, (header := Header.among(rows, expected)), ends[header.row]
