"""What each site gains by joining: a federated run beside the control `alone`, site by site."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedthorn.core.config.scenario import ALONE, POOLED
from fedthorn.core.metrics import METRICS, Metric, paired_interval
from fedthorn.core.training.site_scores import Estimate
from fedthorn.server.comparison import ATTACK, RULE, SEED, Cell, Comparison
from fedthorn.server.records import Sample, Samples
from fedthorn.server.run_folder import RunFolder

CONTROLS = {ALONE, POOLED, "oracle", "server-only"}

SCOPES = {
    "own": "its own part of the test set",
    "held-out": "the examples that it holds out",
    "all": "the whole test set",
}

Case = Sequence[Sample | Estimate]
"""A site's scores on the same examples: alone, with the shared model, and with any personal one."""


@dataclass(frozen=True)
class GainTable:
    title: str
    rows: list[list[str]]
    """A header, and then a row for each site."""
    weakest: str

    @property
    def least(self) -> str:
        return f"Site {self.weakest} gains least."


def gain_tables(comparison: Comparison) -> Iterator[GainTable]:
    """For each rule and setting: on each site's own examples, and on the whole test set."""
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
    scopes: dict[str, dict[int, list[Case]]] = {scope: defaultdict(list) for scope in SCOPES}
    metric = None
    for own, joined in runs:
        alone, federated = own.samples(), joined.samples()
        if not (alone and federated and alone.metric == federated.metric):
            continue
        metric = alone.metric
        cases = [*_on_tests(alone, federated), *_on_held_out(own, joined, metric)]
        for scope, site, case in cases:
            if all(one.value is not None for one in case):
                scopes[scope][site].append(case)

    for scope, where in SCOPES.items():
        if metric and scopes[scope]:
            shown, names = METRICS[metric], runs[0][0].roster().names
            sites = {names.get(n, str(n)): seeds for n, seeds in sorted(scopes[scope].items())}
            heading = f"What each site gains with {title}, in {shown.heading} on {where}"
            yield _table(heading, sites, shown)


def _on_tests(alone: Samples, federated: Samples) -> Iterator[tuple[str, int, Case]]:
    """A personal model is for the site's own examples, so only those are scored by it."""
    shared, personal = next(iter(federated.models.values())), federated.models.get("personal", {})
    for name, parts in alone.models.items():
        for part in parts.keys() & shared.keys():
            case = [parts[part], shared[part], *filter(None, [personal.get(part)])]
            yield "all" if part == "all" else "own", int(name.removeprefix("site-")), case


def _on_held_out(own: RunFolder, joined: RunFolder, metric: str) -> Iterator[tuple[str, int, Case]]:
    alone, is_personal = own.site_scores(), "personal" in joined.summary()
    for site, scores in joined.site_scores().items():
        if site in alone and scores.models:
            models = [alone[site].models["alone"], scores.models["shared"]]
            models += [scores.models[scores.uses]] * is_personal
            yield "held-out", site, [one[metric] for one in models]


def _table(title: str, sites: Mapping[str, Sequence[Case]], metric: Metric) -> GainTable:
    is_personal = len(next(iter(sites.values()))[0]) > 2
    personal = ["shared", "personal", "over shared", "95% interval", "over alone"]
    joined = personal if is_personal else ["joined", "gain"]
    header = ["site", "tested on", "alone", *joined, "95% interval", "joining"]
    rows, gains = [header], {}
    for name, seeds in sites.items():
        means = [fmean(one.value or 0 for one in model) for model in zip(*seeds, strict=True)]
        examples = round(fmean(case[0].examples for case in seeds))
        row = [name, f"{examples:,}", *map(metric.bare, means)]
        if is_personal:
            row += [metric.bare(means[2] - means[1], "+"), metric.span(_mean_interval(seeds, 1))]
        gains[name], ends = means[-1] - means[0], _mean_interval(seeds, 0)
        rows.append(
            [*row, metric.bare(gains[name], "+"), metric.span(ends), _verdict(ends, metric)]
        )
    return GainTable(title, rows, min(gains, key=lambda name: metric.merit(gains[name])))


def _mean_interval(seeds: Sequence[Case], place: int) -> list[float]:
    """Of the last model's score less that at `place`. Seeds may share their examples."""
    intervals = filter(None, (_interval(case[-1], case[place]) for case in seeds))
    return [fmean(ends) for ends in zip(*intervals, strict=True)]


def _interval(ours: Sample | Estimate, theirs: Sample | Estimate) -> list[float] | None:
    if isinstance(ours, Estimate) and isinstance(theirs, Estimate):
        return ours.interval_over(theirs)
    assert isinstance(ours, Sample) and isinstance(theirs, Sample)
    return paired_interval(ours.resampled, theirs.resampled)


def _verdict(ends: Sequence[float], metric: Metric) -> str:
    return {1: "helps", -1: "harms", 0: "cannot be told"}[metric.sign(ends)] if ends else ""
