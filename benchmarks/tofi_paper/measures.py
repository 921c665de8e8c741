"""What is read from the run folders."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from experiments import Experiment, Run
from pydantic import TypeAdapter

from fedthorn.server.report.run_page import curve_of
from fedthorn.server.run_folder import RunFolder

STOPPED = "stopped.txt"
"""In the folder of a run that ended because it could not learn. It holds the reason."""
LAST_EVALUATIONS = 3


def is_finished(run: Run, out: Path) -> bool:
    """A run whose preset has since been given more rounds is not."""
    folder = out / run.folder
    done = RunFolder(folder).summary_if_any().get("rounds", 0)
    return done >= run.scenario.rounds or (folder / STOPPED).exists()


@dataclass(frozen=True)
class Result:
    """A finished run. All figures are in percent."""

    curve: Mapping[int, float]
    """Test accuracy by round. Empty if the run was stopped."""
    honest_refused: float | None = None
    attackers_weight: float | None = None

    @classmethod
    def read(cls, run: Run, out: Path) -> "Result":
        folder, scenario = out / run.folder, run.scenario
        records = RunFolder(folder).rounds()[: scenario.rounds]
        honest, attackers = [], []
        for record in records:
            attacking = scenario.attackers(record.round)
            honest += [client for client in record.clients if client.id not in attacking]
            attackers += [client for client in record.clients if client.id in attacking]
        weight = sum(client.weight for client in honest + attackers)
        curve = {} if (folder / STOPPED).exists() else curve_of(records, "accuracy")
        return cls(
            {number: round(accuracy, 2) for number, accuracy in curve.items()},
            round(100 * sum(not client.weight for client in honest) / (len(honest) or 1), 2),
            round(100 * sum(client.weight for client in attackers) / (weight or 1), 2),
        )

    @property
    def accuracy(self) -> float:
        return self._accuracy_by(max(self.curve))

    @property
    def late_gain(self) -> float:
        """Over the last fifth of the rounds."""
        return self.accuracy - self._accuracy_by(0.8 * max(self.curve))

    def _accuracy_by(self, last_round: float) -> float:
        """Of several evaluations, since some rules swing by ten points from one to the next."""
        values = [value for number, value in self.curve.items() if number <= last_round]
        return fmean(values[-LAST_EVALUATIONS:])


Grid = Mapping[tuple[str, str], list[Result | None]]
"""By rule and attack, each seed's result, or `None` if that run is not finished."""


Results = dict[str, Result]
"""By run folder."""


def stored(file: Path) -> Results:
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {one.pop("run"): TypeAdapter(Result).validate_python(one) for one in lines}


def gathered(runs: Iterable[Run], out: Path, file: Path) -> Results:
    """Adds the finished runs to the file, which outlasts their folders."""
    finished = {run.folder: Result.read(run, out) for run in runs if is_finished(run, out)}
    results = stored(file) | finished
    lines = (json.dumps({"run": name} | asdict(one)) for name, one in sorted(results.items()))
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))
    return results


def grid_of(experiment: Experiment, results: Results) -> Grid:
    grid: dict[tuple[str, str], list[Result | None]] = {}
    for (rule, attack, _), run in experiment.runs().items():
        grid.setdefault((rule, attack), []).append(results.get(run.folder))
    return grid
