"""What each site gains by joining: a federated run beside the control `alone`, site by site."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedthorn.core.config.scenario import ALONE, POOLED
from fedthorn.core.metrics import METRICS, Metric, interval
from fedthorn.server.comparison import ATTACK, RULE, SEED, Cell, Comparison
from fedthorn.server.records import Sample
from fedthorn.server.run_folder import RunFolder

CONTROLS = {ALONE, POOLED, "oracle", "server-only"}

Pair = tuple[Sample, Sample]
"""The samples of a site's own model and of the federation's, on the same examples."""


@dataclass(frozen=True)
class GainTable:
    title: str
    rows: list[list[str]]
    """A header, and then a row for each site."""


def gain_tables(comparison: Comparison) -> Iterator[GainTable]:
    """For each rule and setting: on the whole test set, and on each site's own part of it."""
    finished = [cell for cell in comparison.cells if comparison.summary(cell)]
    alone = [cell for cell in finished if cell.values[RULE] == ALONE]
    for row, columns in comparison.groups().items():
        for column, cells in columns.items():
            runs = [
                (comparison.run(own), comparison.run(cell))
                for cell in cells
                if cell.values[RULE] not in CONTROLS and comparison.summary(cell)
                if (own := next((one for one in alone if _same_setting(one, cell)), None))
            ]
            yield from _tables(f"{row} under {column}" if ATTACK in cells[0].values else row, runs)


def _same_setting(control: Cell, cell: Cell) -> bool:
    shared = (key for key in cell.values if key == SEED or not key.startswith("strategy."))
    return all(control.values[key] == cell.values[key] for key in shared)


def _tables(title: str, runs: Sequence[tuple[RunFolder, RunFolder]]) -> Iterator[GainTable]:
    pairs: dict[str, dict[int, list[Pair]]] = {"all": defaultdict(list), "own": defaultdict(list)}
    metric = None
    for own, joined in runs:
        alone, federated = own.samples(), joined.samples()
        if not (alone and federated and alone.metric == federated.metric):
            continue
        metric, shared = alone.metric, next(iter(federated.models.values()))
        for name, parts in alone.models.items():
            for part in parts.keys() & shared.keys():
                if parts[part].value is not None and shared[part].value is not None:
                    site = int(name.removeprefix("site-"))
                    pairs["all" if part == "all" else "own"][site].append(
                        (parts[part], shared[part])
                    )

    scopes = {"own": "its own part of the test set", "all": "the whole test set"}
    for scope, where in scopes.items():
        if metric and pairs[scope]:
            shown, names = METRICS[metric], runs[0][0].roster().names
            header = ["site", "tested on", "alone", "joined", "gain", "95% interval", "joining"]
            rows = [
                [names.get(n, str(n)), *_row(one, shown)] for n, one in sorted(pairs[scope].items())
            ]
            yield GainTable(
                f"What each site gains with {title}, in {shown.heading} on {where}", [header, *rows]
            )


def _row(seeds: Sequence[Pair], metric: Metric) -> list[str]:
    """Means over the seeds. So are the interval's ends, since seeds may share their examples."""
    alone, joined = (fmean(one.value for one in side) for side in zip(*seeds, strict=True))
    examples = round(fmean(own.examples for own, _ in seeds))
    row = [
        f"{examples:,}",
        metric.bare(alone),
        metric.bare(joined),
        metric.bare(joined - alone, "+"),
    ]
    if not (intervals := list(filter(None, map(_interval_of_difference, seeds)))):
        return [*row, "", ""]
    low, high = (fmean(ends) for ends in zip(*intervals, strict=True))
    merits = metric.merit(low), metric.merit(high)
    verdict = "helps" if min(merits) > 0 else "harms" if max(merits) < 0 else "cannot be told"
    return [*row, f"{metric.bare(low, '+')} to {metric.bare(high, '+')}", verdict]


def _interval_of_difference(pair: Pair) -> list[float] | None:
    samples = zip(pair[0].resampled, pair[1].resampled, strict=True)
    return interval(
        joined - own for own, joined in samples if own is not None and joined is not None
    )
