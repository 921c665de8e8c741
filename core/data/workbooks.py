"""The one sheet of a workbook that holds the table."""

import re
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from fedthorn.core.config.limits import MAX_SHEET_CELLS, MAX_UNPACKED_BYTES
from fedthorn.core.data.header import SEARCHED_ROWS, Header, key_of
from fedthorn.core.data.table_file import TOO_PACKED, TableFile, column_of
from fedthorn.core.errors import InputError
from fedthorn.core.text import list_names

FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]+)(\d+)"[^<>/]*>')


def read_workbook(path: Path, expected: Sequence[str], wanted: str | None) -> TableFile:
    """`wanted` only chooses among several tables, since sites may name their sheets differently."""
    if zipfile.is_zipfile(path):
        _check_limits(path)
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        named = [name for name in book.sheet_names if key_of(name) == key_of(wanted or "")]
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in named or shown}
    tops = {name: sheet.to_python(nrows=SEARCHED_ROWS) for name, sheet in sheets.items()}
    headers = {n: Header.among([[*map(str, r)] for r in top], expected) for n, top in tops.items()}
    tables = [name for name, header in headers.items() if header.matches > 0 and header.below]
    if len(tables) > 1:
        raise InputError(f"{path} has data in the sheets {list_names(tables)}; set data.sheet")
    name = max(tables or sheets, key=lambda name: sheets[name].height)
    (header := headers[name]).require(f"{path}, sheet {name!r}", expected[0])
    if not (rows := sheets[name].to_python()[header.row :]):
        raise InputError(f"{path} has no rows")
    names = column_of(tops[name][header.row - 1]).cast(pa.string()).fill_null("").to_pylist()
    table = pa.table([*map(column_of, zip(*rows, strict=True))], names)
    above = (sheets[name].start or (0, 0))[0] + header.row
    return TableFile(path, table, np.arange(len(rows)) + above + 1).without_margins()


def _check_limits(path: Path) -> None:
    """Calamine fills the box around a sheet's cells, and ends the process if that does not fit."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.filelist) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} {TOO_PACKED}; save the sheet as CSV")
        for name in filter(re.compile(r"worksheets/[^/]*\.xml$").search, archive.namelist()):
            width = height = 0
            for cell in FILLED_CELL.finditer(archive.read(name)):
                width, height = max(width, _column_number(cell[1])), max(height, int(cell[2]))
            if width * height > MAX_SHEET_CELLS:
                raise InputError(
                    f"{path} has a sheet of {height:,} rows and {width:,} columns, and the limit "
                    f"is {MAX_SHEET_CELLS:,} cells; delete any stray cells far from the table"
                )


@cache
def _column_number(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**power for power, letter in enumerate(letters[::-1]))
