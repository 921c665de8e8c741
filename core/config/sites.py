"""Finding the files that `data.sites` stands for, and naming a client after each."""

import glob
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedthorn.core.config.catalog import names_code
from fedthorn.core.config.objects import is_object
from fedthorn.core.config.settings import Problems
from fedthorn.core.text import list_names

JSON_LINES = {".jsonl", ".ndjson"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
TEXTS = {".csv", ".tsv", ".txt", ".tab", ".data", *JSON_LINES}
TABLE_SUFFIXES = {*TEXTS, *(f"{suffix}.gz" for suffix in TEXTS), *WORKBOOKS, ".parquet"}
DATA_SUFFIXES = {*TABLE_SUFFIXES, ".npz"}
NOTES = {
    ".md",
    ".rst",
    ".pdf",
    ".doc",
    ".docx",
    ".html",
    ".py",
    ".r",
    ".ipynb",
    ".sh",
    ".toml",
    ".log",
}
"""Files of these kinds hold no site's data."""
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "readme.txt", "readme", "license"}
CLUTTER |= {"_success", "_metadata", "_common_metadata"}
CLUTTER_STARTS = (".", "~$", "_started_", "_committed_")
FORMATS = "a CSV, TSV or JSON Lines file, also gzipped, a workbook, a Parquet or an .npz file"


def suffix_of(path: Path) -> str:
    """In lower case. That of `a.csv.gz` has two parts."""
    last = path.suffix.lower()
    return Path(path.stem).suffix.lower() + last if last == ".gz" else last


def is_visible(name: str) -> bool:
    """False for what systems and spreadsheets leave beside a user's files."""
    return not name.startswith(CLUTTER_STARTS) and name.casefold() not in CLUTTER


def find_sites(given: str | Sequence[str]) -> dict[str, str]:
    """Each site's data by its name. A list keeps its order, and the others are sorted."""
    objects: dict[Path, str] = {}
    if not isinstance(given, str):
        paths = list(map(Path, given))
        objects = {Path(one): one for one in given if is_object(one)}
    elif Path(given).is_dir():
        paths = _sites_among(Path(given).iterdir())
    else:
        paths = _sites_among(map(Path, glob.glob(given)))  # noqa: PTH207 (the pattern is absolute)
    if not paths:
        raise Problems(("data.sites", f"{given} holds or matches no data file and no folder"))

    # Where all files have one name, as in north/data.csv, their folders tell them apart.
    spellings = [[_stem(path) for path in paths], [path.parent.name for path in paths]]
    for names in spellings:
        if len(set(names)) == len(paths):
            locations = (objects.get(path) or str(_data_in(path)) for path in paths)
            return dict(zip(names, locations, strict=True))
    twice = next(name for name in spellings[0] if spellings[0].count(name) > 1)
    raise Problems(("data.sites", f"two sites would be called {twice}; rename or remove one"))


def _sites_among(paths: Iterable[Path]) -> list[Path]:
    """A file that may be a site's is never passed over."""
    visible = sorted(path for path in paths if is_visible(path.name))
    sites = _data_among(visible)
    if others := [p.name for p in visible if p not in sites and p.suffix.lower() not in NOTES]:
        raise Problems(
            (
                "data.sites",
                f"cannot read {list_names(others)}; save each site's data as "
                f"{FORMATS}, move other files away, or list the sites",
            )
        )
    return sites


def _data_among(paths: Iterable[Path]) -> list[Path]:
    visible = (path for path in paths if is_visible(path.name))
    return sorted(p for p in visible if p.is_dir() or suffix_of(p) in DATA_SUFFIXES)


def _stem(path: Path) -> str:
    if names_code(str(path)):
        return path.name.rpartition(":")[2]
    return path.name if path.is_dir() else path.name[: -len(suffix_of(path)) or None]


def _data_in(path: Path) -> Path:
    """A site's folder holds a folder for each class of images, or else its one data file."""
    inside = _data_among(path.iterdir()) if path.is_dir() else []
    return _sites_among(path.iterdir())[0] if len(inside) == 1 and inside[0].is_file() else path
