"""The folder that holds a comparison, and the tables that its runs come to."""

from __future__ import annotations

import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedthorn.core.config.settings import Settings
from fedthorn.core.csv_text import write_csv
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json, replace_file
from fedthorn.core.metrics import OF_ATTACKS, SHOWN, leading_metric
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder

FORMAT = 1
MANIFEST = "comparison.json"
RULE, ATTACK, SEED = "strategy.name", "attack.name", "seed"
ONLY_COLUMN = "result"
"""The heading of a table's one column, where the attack is not varied."""
FIGURES = [*SHOWN, "best_round", "threshold"]


class Cell(Settings):
    values: dict[str, Any]
    """The varied keys' values, with `None` for a key that this rule or attack does not take."""
    folder: str
    note: str | None = None
    error: str | None = None


class Manifest(Settings):
    format: int = FORMAT
    cells: Annotated[list[Cell], Field(min_length=1)]


@dataclass(frozen=True)
class Entry:
    """One figure of the runs that differ only in their seed."""

    values: list[float]
    failed: int
    runs: int

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    def text(self, figure: str) -> str:
        if self.mean is None:
            return "failed" if self.failed else "-"
        text = SHOWN[figure].bare(self.mean)
        if len(self.values) > 1:
            text += f" ± {SHOWN[figure].bare(statistics.stdev(self.values))}"
        if len(self.values) < self.runs:
            text += (
                f" ({self.failed} failed)"
                if self.failed
                else f" ({len(self.values)} of {self.runs})"
            )
        return text


@dataclass(frozen=True)
class Table:
    figure: str
    columns: list[str]
    """The attacks."""
    rows: dict[str, list[Entry]]

    def worst(self, row: str) -> str:
        """A row's worst mean over the attacks, which is unknown if a cell is missing."""
        means = [entry.mean for entry in self.rows[row]]
        known = [mean for mean in means if mean is not None]
        if len(known) < len(means):
            return "-"
        worst = min(known, key=SHOWN[self.figure].merit)
        return Entry([worst], 0, 1).text(self.figure)

    def caption(self) -> str:
        return f"Test {SHOWN[self.figure].heading}: mean ± standard deviation over the seeds."

    def text(self) -> list[list[str]]:
        title = SHOWN[self.figure].heading
        several = len(self.columns) > 1
        return [[title, *self.columns, *["worst"] * several]] + [
            [row, *(entry.text(self.figure) for entry in entries), *[self.worst(row)] * several]
            for row, entries in self.rows.items()
        ]


@dataclass
class Comparison:
    path: Path
    cells: list[Cell]

    @classmethod
    def begin(cls, path: Path, cells: list[Cell]) -> Comparison:
        if not (path / MANIFEST).exists() and (held := next(path.glob("[!.]*"), None)):
            raise InputError(f"{path} holds {held.name} and no comparison; choose another --out")
        comparison = cls(path, cells)
        comparison._save()
        return comparison

    @classmethod
    def open(cls, path: Path) -> Comparison:
        manifest = read_json(path / MANIFEST, Manifest)
        if manifest.format > FORMAT:
            raise InputError(f"{path} has format {manifest.format}, from a newer FedThorn; upgrade")
        return cls(path, manifest.cells)

    def record_failure(self, cell: Cell, error: str) -> Cell:
        """Marks all the cells that share this one's run as failed."""
        self.cells = [
            one.model_copy(update={"error": error}) if one.folder == cell.folder else one
            for one in self.cells
        ]
        self._save()
        return cell.model_copy(update={"error": error})

    def summary(self, cell: Cell) -> Record:
        folder = RunFolder(self.path / cell.folder)
        return folder.summary() if not cell.error and folder.summary_file.exists() else {}

    def groups(self) -> dict[str, dict[str, list[Cell]]]:
        """The runs by row, which is the rule and any other axis, and then by attack."""
        groups: dict[str, dict[str, list[Cell]]] = {}
        for cell in self.cells:
            row = groups.setdefault(self.row_label(cell), {})
            column = self._label(cell, ATTACK, "attack.", (SEED,)) or ONLY_COLUMN
            row.setdefault(column, []).append(cell)
        return groups

    def metric(self) -> str:
        """The one that most of its runs lead with. Runs of format 1 have no say beside others."""
        summaries = [summary for cell in self.cells if (summary := self.summary(cell))]
        naming = [summary for summary in summaries if "metric" in summary] or summaries or [{}]
        return statistics.mode(map(leading_metric, naming))

    def tables(self) -> list[Table]:
        groups, summaries = self.groups(), {cell.folder: self.summary(cell) for cell in self.cells}

        def entry(cells: Sequence[Cell], figure: str) -> Entry:
            values = [summaries[cell.folder].get(figure) for cell in cells]
            failed = sum(cell.error is not None for cell in cells)
            return Entry([value for value in values if value is not None], failed, len(cells))

        tables = []
        main = self.metric()
        for figure in (main, *OF_ATTACKS):
            columns = list(
                {
                    column: None
                    for row in groups.values()
                    for column, cells in row.items()
                    if figure == main or entry(cells, figure).values
                }
            )
            if columns:
                rows = {
                    name: [entry(row.get(column, []), figure) for column in columns]
                    for name, row in groups.items()
                }
                tables.append(Table(figure, columns, rows))
        return tables

    def remarks(self) -> list[str]:
        notes = [f"{self.row_label(cell)}: {cell.note}" for cell in self.cells if cell.note]
        failures = [f"{cell.folder} failed: {cell.error}" for cell in self.cells if cell.error]
        summaries = [self.summary(cell) for cell in self.cells]
        warnings = [
            f"Warning: {text}" for one in summaries for text in one.get("data_warnings", [])
        ]
        return list(dict.fromkeys([*self._uncertainty(summaries), *warnings, *notes, *failures]))

    def _uncertainty(self, summaries: Sequence[Record]) -> list[str]:
        name = self.metric()
        if not (
            known := [one for one in summaries if one.get("interval") and one["metric"] == name]
        ):
            return []
        half = statistics.median((one["interval"][1] - one["interval"][0]) / 2 for one in known)
        return [
            f"On {known[0]['examples']:,} test examples, one run's {SHOWN[name].title} is "
            f"uncertain by about ±{SHOWN[name].text(half)} (95%)."
        ]

    def write_results(self) -> list[Record]:
        """Writes `results.csv`, and gives its rows."""
        summaries = [self.summary(cell) for cell in self.cells]
        figures = [name for name in FIGURES if any(name in summary for summary in summaries)]
        figures += ["seconds", "bytes_up", "bytes_down", "model_sha256"]
        header = [*self.cells[0].values, "status", *figures, "folder", "note"]
        rows: list[list[object]] = [[*header, "metric", "interval_low", "interval_high"]]
        for cell, summary in zip(self.cells, summaries, strict=True):
            status = "failed" if cell.error else "done" if summary else "unfinished"
            found = [summary.get(name) for name in figures]
            row = [*cell.values.values(), status, *found, cell.folder, cell.error or cell.note]
            rows.append([*row, summary.get("metric"), *(summary.get("interval") or [None, None])])
        text = io.StringIO()
        write_csv(text, rows)
        replace_file(self.path / "results.csv", text.getvalue())
        return [dict(zip(map(str, rows[0]), row, strict=True)) for row in rows[1:]]

    @cached_property
    def _short_names(self) -> dict[str, str]:
        """Users' rules and attacks without their folders, where that leaves them distinct."""
        names = {
            cell.values[key] for cell in self.cells for key in (RULE, ATTACK) if key in cell.values
        }
        short = {name: re.sub(r"/.*/|\.py(?=:)|^object:", "", name) for name in names}
        return short if len(set(short.values())) == len(names) else {}

    def row_label(self, cell: Cell) -> str:
        return self._label(cell, RULE, "", (ATTACK, SEED))

    def _save(self) -> None:
        replace_file(self.path / MANIFEST, Manifest(cells=self.cells).model_dump_json(indent=2))

    def _label(self, cell: Cell, main: str, prefix: str, without: Sequence[str]) -> str:
        """A row is named by the keys outside `attack`, and a column by those inside it."""
        words = [
            self._short_names.get(value, value)
            if key == main
            else f"{key.removeprefix(prefix)}={value}"
            for key, value in sorted(cell.values.items(), key=lambda item: item[0] != main)
            if value is not None
            and key not in without
            and key.startswith("attack.") == bool(prefix)
        ]
        return " ".join(words)
