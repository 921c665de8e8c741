"""The model in a run folder: the result of a finished run, or what a stopped one has reached."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from fedthorn.core.checksums import tensors_sha256
from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.scenario import ALONE, Scenario
from fedthorn.core.config.stored import read_stored
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.metrics import METRICS
from fedthorn.core.tasks.base import Task
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import Nested, result_models, saved_model
from fedthorn.core.training.personal_file import OwnModel
from fedthorn.core.training.site_scores import PERSONAL
from fedthorn.core.training.weight_files import load_weights, read_weights_file
from fedthorn.server.checkpoint import Checkpoint
from fedthorn.server.evaluation import Models
from fedthorn.server.records import Record, of_model
from fedthorn.server.run_folder import RunFolder
from fedthorn.strategies.state import State, section, with_prefix


@dataclass(frozen=True)
class StoredModel:
    learner: Learner
    schema: Schema
    task: Task
    """It has the decision threshold that was chosen for this model, if one was."""
    metric: str
    own_loss: bool
    """Whether it was trained on a user's loss, which is not imported."""
    data: DataSettings
    scenario: Scenario
    figures: Record
    """Those of its latest evaluation. A site's folder has none."""
    is_personal: bool = False
    """Whether it is a site's own version of the run's model."""


def load_stored_model(
    folder: RunFolder, code: str | None = None, *, shared: bool = False, device: str = "auto"
) -> StoredModel:
    """Imports only the model's code, which `code` names if it has moved."""
    if not (folder.summary_file.exists() or folder.checkpoint_file.exists()):
        raise InputError(f"{folder.path} holds no run that has finished a round")
    summary = folder.summary() if folder.summary_file.exists() else None
    changes: dict[str, object] = {"train.device": device} | ({"model.name": code} if code else {})
    if summary:  # the model's file has every layer
        changes |= {"model.weights": None, "model.from_run": None}
    scenario, schema = read_stored(folder.scenario_file, changes), folder.schema()
    if own_loss := scenario.train.has_own_loss:
        scenario = scenario.with_section("train", loss="auto")
    network = saved_model(scenario, schema, topology_of(scenario).models[0])

    if summary is None:
        learner = Learner.of(network, schema, scenario.train)
        figures = _take_checkpoint(learner, scenario, folder)
    else:
        _take_file(network, folder.model_file(), summary)
        learner = Learner.of(network, schema, scenario.train)
        figures = of_model(summary, next(iter(summary.get("models", [""]))))
    file = folder.path / PERSONAL
    if is_personal := bool(summary) and not shared and file.exists():
        own = OwnModel.read(file, learner.layout, figures["model_sha256"])
        learner.write(own.weights)
        figures = {"threshold": own.threshold}
    task, metric = replace(schema.task, threshold=figures.get("threshold")), scenario.select.metric
    if metric == "auto" or (own_loss and metric == "loss"):
        metric = task.default_metric
    if own_loss and metric == "loss":  # which is not imported
        metric = task.metrics[0]
    return StoredModel(
        learner, schema, task, metric, own_loss, scenario.data, scenario, figures, is_personal
    )


def load_results(folder: RunFolder, scenario: Scenario) -> Models:
    """All the models of a finished run."""
    summary, schema, models = folder.summary(), folder.schema(), {}
    for name, network in result_models(scenario, schema).items():
        _take_file(network, folder.model_file(name), of_model(summary, name))
        learner = Learner.of(network, schema, scenario.train)
        models[name] = learner, learner.read()
    return models


def _take_file(network: nn.Module, file: Path, figures: Record) -> None:
    load_weights(network, state := read_weights_file(file), file)
    if tensors_sha256(state) != figures["model_sha256"]:
        raise InputError(f"{file} is damaged: it is not the model that the run saved")


def _take_checkpoint(learner: Learner, scenario: Scenario, folder: RunFolder) -> Record:
    """Gives the learner its weights, and returns the figures of their latest evaluation."""
    if scenario.strategy.name == ALONE:
        raise InputError(f"{folder.path} holds a model for each site; finish it with --resume")
    checkpoint, name = Checkpoint.read(folder.checkpoint_file), topology_of(scenario).models[0]
    records = [*folder.rounds()[: checkpoint.record.round - 1], checkpoint.record]
    evaluated = [record.as_dict() for record in records if record.figures]
    if tensors := section(name, checkpoint.best):
        metric = evaluated[0]["metric"]
        values = [(of_model(one["validation"], name)[metric], one) for one in evaluated]
        defined = [pair for pair in values if pair[0] is not None]
        record = max(defined, key=lambda pair: METRICS[metric].merit(pair[0]))[1]
        number = record["round"]
    else:
        tensors, number = _last_weights(learner, dict(checkpoint.arrays), name), len(records)
        record = evaluated[-1] if evaluated else {}
    if missing := learner.layout.slots.keys() - tensors.keys():
        raise InputError(
            f"{folder.checkpoint_file} does not fit the model: it lacks {min(missing)}"
        )
    if any(tuple(tensors[key].shape) != slot.shape for key, slot in learner.layout.slots.items()):
        raise InputError(f"{folder.checkpoint_file} does not fit the model: the shapes differ")
    learner.write(learner.layout.weights(tensors))
    log.warning("%s has not finished, so this is the model of its round %d", folder.path, number)
    return of_model(record, name)


def _last_weights(learner: Learner, arrays: State, name: str) -> State:
    """A coordinator with several models puts each one's name before its tensors'."""
    if isinstance(learner.model, Nested):
        return arrays | with_prefix("own", section(name, arrays))
    return arrays if learner.layout.slots.keys() <= arrays.keys() else section(name, arrays)
