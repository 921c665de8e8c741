"""The folder that holds a comparison, and the tables that its runs come to."""

from __future__ import annotations

import io
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.settings import Settings
from fedthorn.core.csv_text import write_csv
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_json, replace_file
from fedthorn.core.metrics import OF_ATTACKS, SHOWN, leading_metric
from fedthorn.server.purify.account import why_not
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.summary import flag_rates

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
class Table:
    """One figure, by rule and by attack."""

    figure: str
    columns: list[str]
    """The attacks."""
    means: list[list[float]]
    """NaN where an entry is missing."""
    rows: list[list[str]]
    """As text: a header, and then each rule's name, its entries and its worst."""
    seeds: int

    @property
    def title(self) -> str:
        spread = f"mean ± standard deviation over {self.seeds} seeds"
        return f"Test {SHOWN[self.figure].heading}: {spread if self.seeds > 1 else 'one seed'}."


@dataclass(frozen=True)
class Comparison:
    """It reads each run's summary once, when that is first needed."""

    path: Path
    cells: list[Cell]

    @classmethod
    def open(cls, path: Path) -> Comparison:
        manifest = read_json(path / MANIFEST, Manifest)
        if manifest.format > FORMAT:
            raise InputError(f"{path} has format {manifest.format}, from a newer FedThorn; upgrade")
        return cls(path, manifest.cells)

    def save(self) -> None:
        path = self.path
        if not (path / MANIFEST).exists() and (held := next(path.glob("[!.]*"), None)):
            raise InputError(f"{path} holds {held.name} and no comparison; choose another --out")
        replace_file(path / MANIFEST, Manifest(cells=self.cells).model_dump_json(indent=2))

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / cell.folder)

    def summary(self, cell: Cell) -> Record:
        """That of a failed or unfinished run is empty."""
        return self._summaries[cell.folder]

    @cached_property
    def _summaries(self) -> dict[str, Record]:
        return {c.folder: {} if c.error else self.run(c).summary_if_any() for c in self.cells}

    @cached_property
    def metric(self) -> str:
        """The one that most of its runs lead with. Runs of format 1 have no say beside others."""
        summaries = [summary for cell in self.cells if (summary := self.summary(cell))]
        naming = [summary for summary in summaries if "metric" in summary] or summaries or [{}]
        return statistics.mode(map(leading_metric, naming))

    def groups(self) -> dict[str, dict[str, list[Cell]]]:
        """The runs by row, which is the rule and any other axis, and then by attack."""
        groups: dict[str, dict[str, list[Cell]]] = {}
        for cell in self.cells:
            row = groups.setdefault(self._label(cell, RULE), {})
            row.setdefault(self._label(cell, ATTACK) or ONLY_COLUMN, []).append(cell)
        return groups

    def naming(self, cell: Cell, main: str) -> tuple[str, dict[str, Any]]:
        """A row's rule and its keys outside `attack`, or a column's attack and its keys inside."""
        own = {
            key: self._short_names.get(str(value), value)
            for key, value in cell.values.items()
            if value is not None and key != SEED and key.startswith("attack.") == (main == ATTACK)
        }
        return own.pop(main, ""), own

    def tables(self) -> list[Table]:
        return [table for table in map(self._table, (self.metric, *OF_ATTACKS)) if table.columns]

    def remarks(self) -> list[str]:
        name, cells = self.metric, self.cells
        summaries, remarks = [self.summary(cell) for cell in cells], []
        if known := [one for one in summaries if one.get("interval") and one["metric"] == name]:
            half = statistics.median((one["interval"][1] - one["interval"][0]) / 2 for one in known)
            remarks.append(
                f"On {known[0]['examples']:,} test examples, one run's {SHOWN[name].title} is "
                f"uncertain by about ±{SHOWN[name].text(half)} (95%)."
            )
        remarks += self._earlier_models()
        remarks += [f"Warning: {t}" for one in summaries for t in one.get("data_warnings", [])]
        remarks += [f"{self._label(cell, RULE)}: {cell.note}" for cell in cells if cell.note]
        remarks += [
            f"{cell.folder} is not purified: {why_not(summary)}."
            for cell, summary in zip(cells, summaries, strict=True)
            if "not_purified" in summary
        ]
        remarks += [f"{cell.folder} failed: {cell.error}" for cell in cells if cell.error]
        return list(dict.fromkeys(remarks))

    def write_results(self) -> list[Record]:
        """Writes `results.csv`, and gives its rows."""
        figures = [name for name in FIGURES if any(name in one for one in self._summaries.values())]
        figures += ["seconds", "bytes_up", "bytes_down", "model_sha256"]
        rows, has_earlier = [], any("from_run" in one for one in self._summaries.values())
        for cell in self.cells:
            summary = self.summary(cell)
            low, high = summary.get("interval") or (None, None)
            rows.append(
                cell.values
                | {"status": "failed" if cell.error else "done" if summary else "unfinished"}
                | {name: summary.get(name) for name in figures}
                | {"folder": cell.folder, "note": cell.error or cell.note}
                | {"metric": summary.get("metric"), "interval_low": low, "interval_high": high}
                | (_beside_earlier(summary) if has_earlier else {})
                | flag_rates(summary, self.run(cell).rounds() if summary else [])
            )
        write_csv(text := io.StringIO(), [list(rows[0]), *(list(row.values()) for row in rows)])
        replace_file(self.path / "results.csv", text.getvalue())
        return rows

    def _earlier_models(self) -> list[str]:
        scores, shown = defaultdict(list), SHOWN[self.metric]
        for old in (one.get("from_run", {}) for one in self._summaries.values()):
            if old.get(self.metric) is not None:
                scores[old["run"], old["model_sha256"]].append(old[self.metric])
        return [
            f"Before these runs, the model of {run} has {shown.title} "
            f"{shown.text(statistics.fmean(values))} on the same test data."
            for (run, _), values in scores.items()
        ]

    def _table(self, figure: str) -> Table:
        """An attack's own figure has columns only for the attacks that give it."""
        groups, shown = self.groups(), SHOWN[figure]
        wanted = (c for c in self.cells if figure == self.metric or self._values([c], figure))
        columns = list(dict.fromkeys(self._label(c, ATTACK) or ONLY_COLUMN for c in wanted))
        several = len(columns) > 1
        header = [shown.heading, *columns, *["worst"] * several]
        table = Table(figure, columns, [], [header], len({c.values.get(SEED) for c in self.cells}))
        for name, row in groups.items():
            entries = [row.get(column, []) for column in columns]
            values = [self._values(seeds, figure) for seeds in entries]
            table.means.append([statistics.fmean(one) if one else math.nan for one in values])
            table.rows.append([name, *(self._entry(seeds, figure) for seeds in entries)])
            if several:  # the worst is unknown if an entry is missing
                worst = min(table.means[-1], key=shown.merit)
                table.rows[-1].append(shown.bare(worst) if all(values) else "-")
        return table

    def _values(self, cells: Sequence[Cell], figure: str) -> list[float]:
        values = (self.summary(cell).get(figure) for cell in cells)
        return [value for value in values if value is not None]

    def _entry(self, seeds: Sequence[Cell], figure: str) -> str:
        """One figure of the runs that differ only in their seed."""
        values, failed = self._values(seeds, figure), sum(bool(cell.error) for cell in seeds)
        if not values:
            return "failed" if failed else "-"
        text = SHOWN[figure].bare(statistics.fmean(values))
        if len(values) > 1:
            text += f" ± {SHOWN[figure].bare(statistics.stdev(values))}"
        if len(values) < len(seeds):
            text += f" ({failed} failed)" if failed else f" ({len(values)} of {len(seeds)})"
        return text

    @cached_property
    def _short_names(self) -> dict[str, str]:
        """Names of users' code without their folders, where that leaves them distinct."""
        names = {str(value) for cell in self.cells for value in cell.values.values()}
        names = {name for name in names if ":" in name and not is_pretrained(name)}
        short = {name: re.sub(r"/.*/|\.py(?=:)|^object:", "", name) for name in names}
        return short if len(set(short.values())) == len(names) else {}

    def _label(self, cell: Cell, main: str) -> str:
        name, parameters = self.naming(cell, main)
        others = [f"{key.removeprefix('attack.')}={value}" for key, value in parameters.items()]
        return " ".join([name, *others]).lstrip()


def _beside_earlier(summary: Record) -> Record:
    old = summary.get("from_run", {})
    low, high = old.get("difference_interval") or (None, None)
    change = {"change": old.get("difference"), "change_low": low, "change_high": high}
    return {"before": old.get(old.get("metric"))} | change
