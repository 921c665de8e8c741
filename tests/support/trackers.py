"""TensorBoard's and MLflow's own readers, and a real MLflow server."""

import os
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from urllib.request import urlopen

import numpy as np
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import rounds_of
from tests.support.toys import eventually, free_port


def recorded(folder, sites=None):
    """The curves that the docs promise, from `rounds.jsonl`. `sites` gives each one's word."""
    curves, most = defaultdict(list), 0
    for line in rounds_of(folder):
        clients = line["clients"]
        most = max(most, *(one["epsilon"] or 0 for one in clients))
        points = {key: one for key, one in line.items() if key != "round"}
        points |= {f"validation/{key}": one for key, one in line.get("validation", {}).items()}
        points["epsilon"] = most or None
        points["clients/accepted"] = sum(not one["code"] for one in clients)
        points["clients/absent"] = sum(one["code"] == "no-reply" for one in clients)
        points["clients/refused"] = sum(one["code"] not in (None, "no-reply") for one in clients)
        shown = [{key: one[key] for key in ("id", "weight", "epsilon")} for one in clients]
        for site in [*shown, *line.get("sites", [])]:
            word = sites[site["id"]] if sites else site["id"]
            points |= {f"sites/{word}/{key}": one for key, one in site.items() if key != "id"}
        for key, value in points.items():
            if isinstance(value, int | float):
                curves[key].append((line["round"], value))
    return dict(curves)


def in_float32(curves):
    return {key: [(n, float(np.float32(one))) for n, one in curve] for key, curve in curves.items()}


def events_in(folder):
    everything = {"scalars": 0, "tensors": 0}
    return EventAccumulator(str(folder / "tensorboard"), everything).Reload()


def in_tensorboard(folder):
    events = events_in(folder)
    tags = events.Tags()["scalars"]
    return {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in tags}


def mlflow_runs(client, experiment="fedthorn"):
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def in_mlflow(client, run):
    return {
        key: sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
        if not key.startswith("summary/")
    }


def check_both(folder, client, run, sites=None):
    expected = recorded(folder, sites)
    assert in_mlflow(client, run) == expected
    assert in_tensorboard(folder) == in_float32(expected)


class MLflowServer:
    """MLflow's own web application. `mlflow server` starts more, which needs the full package."""

    def __init__(self, folder, database):
        self.port, self.folder, self.database = free_port(), folder, database
        self.uri, self.process = f"http://127.0.0.1:{self.port}", None

    def start(self):
        stores = {"_MLFLOW_SERVER_FILE_STORE": self.database}
        stores["_MLFLOW_SERVER_ARTIFACT_ROOT"] = str(self.folder / "artifacts")
        command = ["flask", "--app", "mlflow.server", "run", "--port", str(self.port)]
        with (log := self.folder / "mlflow.log").open("a") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *command], env=os.environ | stores, stdout=file, stderr=file
            )
        eventually(lambda: self.process.poll() is not None or self._answers(), log.read_text)
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self):
        return MlflowClient(self.uri)

    def _answers(self):
        with (
            suppress(OSError),
            urlopen(f"{self.uri}/api/2.0/mlflow/experiments/get?experiment_id=0"),
        ):
            return True
