"""Handing a table's file to the library that reads its format."""

import gzip
import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import charset_normalizer
import numpy as np
import pyarrow as pa
from python_calamine import CalamineError

from fedthorn.core.config.limits import MAX_UNPACKED_BYTES
from fedthorn.core.config.sites import JSON_LINES, WORKBOOKS, suffix_of
from fedthorn.core.data.delimited import read_delimited
from fedthorn.core.data.table_file import TOO_PACKED, TableFile, check_size, column_of
from fedthorn.core.data.workbooks import read_workbook
from fedthorn.core.errors import InputError

DAMAGE = (pa.ArrowException, CalamineError, BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def read_table_file(
    path: Path, expected: Sequence[str], sheet: str | None, parts: Sequence[Path] = ()
) -> TableFile:
    """`expected` are names that the header should hold. `parts` are a folder's Parquet files."""
    suffix = suffix_of(path).removesuffix(".gz")
    try:
        if parts or suffix == ".parquet":
            import pyarrow.dataset  # it brings pandas, if that is installed

            files = [str(file.absolute()) for file in parts or [path]]
            hive = {"partitioning": "hive", "partition_base_dir": str(path.absolute())}
            dataset = pyarrow.dataset.dataset(files, **hive if parts else {})
            check_size(path, dataset.count_rows(), len(dataset.schema))
            table = dataset.to_table()
        elif suffix in JSON_LINES:
            table = _read_json_lines(path)
        elif suffix in WORKBOOKS:
            return read_workbook(path, expected, sheet)
        else:
            return read_delimited(path, _as_utf8(path), expected)
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: {error}") from None
    return TableFile(path, table, np.arange(1, len(table) + 1))


def _read_json_lines(path: Path) -> pa.Table:
    """Arrow's reader refuses NaN, which Python writes, and "NA" among numbers."""
    rows = []
    for number, line in enumerate(_as_utf8(path).splitlines(), start=1):
        try:
            rows += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{path}, line {number} is not one JSON object") from None
    check_size(path, len(rows), len(names := dict.fromkeys(key for row in rows for key in row)))
    return pa.table({name: column_of(row.get(name) for row in rows) for name in names})


def _as_utf8(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        content = path.read_bytes()
    else:
        with gzip.open(path) as file:
            if len(content := file.read(MAX_UNPACKED_BYTES + 1)) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} {TOO_PACKED}; unpack it first")
    # A table is no prose, so an encoding is judged by whether it decodes, and not by the result.
    text = charset_normalizer.from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if text is None:
        raise InputError(f'{path} is not UTF-8, UTF-16 or Windows-1252; save it as "CSV UTF-8"')
    return content if text.encoding == "utf_8" and not text.bom else text.output()
