"""A run as an MLflow run, and a comparison as the parent of its runs."""

import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from sqlalchemy import make_url

from fedthorn.core.files import replace_file
from fedthorn.core.text import visible
from fedthorn.server.tracking.destination import Destination, Status, Update
from fedthorn.server.tracking.history import EVERY_ROUND, History, plain_word

EXPERIMENT = "fedthorn"
ID_FILE, ID_TAG = ".mlflow-id", "fedthorn.id"
QUICK_ATTEMPT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
"""Left to itself, MLflow tries a server for many minutes, and repeats requests that got through."""


class MLflow(Destination):
    def __init__(self, comparison: Path | None) -> None:
        super().__init__(comparison)
        os.environ.update(QUICK_ATTEMPT | dict(os.environ))
        _create_whole_database(get_tracking_uri())
        self.client = MlflowClient()
        self.experiment = self._experiment()
        self.parent: str | None = None
        if comparison is not None:
            run = next(self._runs_of(comparison), None) or self._begin(comparison, time.time())
            self.parent = run.info.run_id
            self.client.update_run(run.info.run_id, Status.RUNNING)

    def open(self, history: History) -> Update:
        folder = history.folder.path
        found = (run for run in self._runs_of(folder) if history.includes(*_last_round(run)))
        run = next(found, None) or self._begin(folder, history.likely_start())
        return TrackedRun(self.client, run, history).update

    def close(self, status: Status) -> None:
        if self.parent is not None:
            self.client.set_terminated(self.parent, status)

    def _experiment(self) -> str:
        """`mlflow.set_experiment` sets the id, so this also follows a program's own choice."""
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        found = self.client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self.client.create_experiment(name))

    def _runs_of(self, folder: Path) -> Iterator[Run]:
        """By an id of our own, since the reply that tells MLflow's may be lost. Oldest first."""
        query = f"tags.`{ID_TAG}` = '{_id_of(folder)}'"
        return reversed(self.client.search_runs([self.experiment], query))

    def _begin(self, folder: Path, started: float) -> Run:
        tags = {ID_TAG: _id_of(folder), "fedthorn.folder": visible(str(folder))}
        tags |= {MLFLOW_PARENT_RUN_ID: self.parent} if self.parent else {}
        name = visible(folder.name)[:250]
        return self.client.create_run(self.experiment, _milliseconds(started), tags, name)


class TrackedRun:
    def __init__(self, client: MlflowClient, run: Run, history: History) -> None:
        self.client, self.history = client, history
        self.id, self.started, self.status = run.info.run_id, run.info.start_time, run.info.status
        self.params, self.tags = dict(run.data.params), dict(run.data.tags)
        self.latest = _latest_points(run)
        self._rounds = 0

    def update(self, status: Status) -> None:
        history = self.history
        settings = {plain_word(k): v[:MAX_PARAM_VAL_LENGTH] for k, v in history.settings.items()}
        params = {key: value for key, value in settings.items() if key not in self.params}
        tags = {key: one for key, one in self._tags(settings).items() if self.tags.get(key) != one}
        self.client.log_batch(
            self.id,
            metrics=[*self._points(), *self._results()],
            params=[Param(key, value) for key, value in params.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        if status == Status.RUNNING != self.status:
            self.client.update_run(self.id, status)
        elif status != Status.RUNNING and (status != self.status or tags):
            self.client.set_terminated(self.id, status)
        self.params, self.tags = self.params | params, self.tags | tags
        self._rounds, self.status = len(history.steps), status

    def _points(self) -> Iterator[Metric]:
        """With fixed times, since MLflow then drops the copy if a request that we gave up lands."""
        for step in self.history.steps[self._rounds :]:
            moment = self.started + _milliseconds(step.elapsed)
            for key, value in step.values.items():
                if key not in self.latest or self.latest[key][0] < step.round:
                    yield Metric(key, value, moment, step.round)

    def _results(self) -> Iterator[Metric]:
        rounds = len(self.history.steps)
        for name, value in self.history.figures.items():
            if self.latest.get(key := f"summary/{name}") != (rounds, value):
                self.latest[key] = rounds, value
                yield Metric(key, value, _milliseconds(time.time()), rounds)

    def _tags(self, settings: Mapping[str, str]) -> dict[str, str]:
        """A parameter can never change, so the value that a resume gives it becomes a tag."""
        history = self.history
        tags = {f"site.{site}": name[:MAX_PARAM_VAL_LENGTH] for site, name in history.names.items()}
        tags |= history.hashes
        return tags | {
            key: value
            for key, value in settings.items()
            if self.params.get(key, value) != value or key in self.tags
        }


def _latest_points(run: Run) -> dict[str, tuple[int, float]]:
    """Each curve's last round and value."""
    return {one.key: (one.step, one.value) for one in run.data.to_proto().metrics}


def _last_round(run: Run) -> tuple[int, float]:
    return _latest_points(run).get(EVERY_ROUND, (0, 0.0))


def _id_of(folder: Path) -> str:
    if not (file := folder / ID_FILE).exists():
        replace_file(file, uuid.uuid4().hex)
    return uuid.UUID(file.read_text()).hex


def _create_whole_database(uri: str) -> None:
    """MLflow takes a second to set up a new file, which a kill or a second run would ruin."""
    if not uri.startswith("sqlite:"):
        return
    url = make_url(uri)
    if not (file := Path(url.database or "")).exists() and file.parent.is_dir():
        with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=file.parent) as folder:
            draft = Path(folder, file.name)
            MlflowClient(url.set(database=str(draft)).render_as_string())
            with suppress(OSError):  # another run was quicker
                os.link(draft, file)


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
