"""The model that a run starts from, scored beside the new one on the same test set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from fedthorn.core.checksums import tensors_sha256
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.matching import Match
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.data.splits import Splits
from fedthorn.core.errors import InputError
from fedthorn.core.metrics import paired_interval
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.scoring import Scores
from fedthorn.core.training.weight_files import read_weights_file
from fedthorn.server.records import Record

NEVER = -1e4
"""The logit of a class that the earlier model does not know."""


@dataclass(frozen=True)
class Predecessor:
    earlier: Earlier
    match: Match
    sha256: str
    scores: Scores
    rival: str
    """The name of the run's model that starts from it."""

    @classmethod
    def of(cls, scenario: Scenario, splits: Splits) -> Self | None:
        """It is scored at once, since its file may be gone when the run ends."""
        if (earlier := splits.earlier) is None:
            return None
        match = Match.of(earlier.schema, splits.schema)
        model = build_model(scenario.model, splits.schema, scenario.seed)
        learner = Learner.of(model, splits.schema, scenario.train)
        try:
            scores = Scores.of(learner, learner.read(), _as_seen_before(splits.test, match))
        except (RuntimeError, TypeError, ValueError) as error:
            raise earlier.refusal(f"made a model that fails on this data: {error}") from error
        scores = _deciding_as_before(scores, match, earlier.origin.threshold)
        rival = topology_of(scenario).models[-1]
        return cls(earlier, match, checked_sha256(earlier), scores, rival)

    def beside(self, tests: Mapping[str, Scores], metric: str) -> Record:
        """The summary's `from_run`. `tests` has the scores of the run's models, by name."""
        match, old = self.match, self.scores
        figures = old.in_full(metric)
        if match.new_classes:  # it gives them no chance, so its loss is infinite
            figures |= {"loss": None} | ({"interval": None} if metric == "loss" else {})
        facts: Record = {"run": self.earlier.origin.run, "model_sha256": self.sha256}
        facts |= {"new_classes": match.new_classes, "new_categories": match.new_categories}
        facts |= {"new_columns": match.new_columns, "compared_with": self.rival}
        new = tests.get(self.rival)  # under `alone` there is none
        if new and (value := new.metric(metric)) is not None and figures[metric] is not None:
            facts["difference"] = value - figures[metric]
            samples = (one.resampled(metric) for one in (new, old))
            facts["difference_interval"] = paired_interval(*samples)
        return {"metric": metric} | figures | facts


def checked_sha256(earlier: Earlier) -> str:
    digest = tensors_sha256(read_weights_file(earlier.file))
    if earlier.origin.model_sha256 not in (None, digest):
        raise InputError(f"{earlier.file} is damaged: it is not the model that its run saved")
    return digest


def _as_seen_before(test: Examples, match: Match) -> Examples:
    if not match.inputs:
        return test
    source = ArraySource(match.as_seen_before(test.stored_inputs().numpy()))
    return replace(Examples.of(source, test.labels, test.schema), clusters=test.clusters)


def _deciding_as_before(scores: Scores, match: Match, threshold: float | None) -> Scores:
    old, outputs = match.old, scores.outputs.clone()
    if not old.classes:
        return scores
    outputs[:, match.outputs.added] = NEVER
    if threshold is None:
        return replace(scores, outputs=outputs)
    positive = old.positive or old.classes[-1]
    if not match.outputs:
        same = positive == (match.new.positive or old.classes[-1])
        task = replace(scores.task, threshold=threshold if same else 1 - threshold)
        return replace(scores, task=task)
    # Beyond two classes a task has no threshold. Moving the logit by it decides alike.
    outputs[:, scores.task.classes.index(positive)] -= torch.tensor(threshold).logit(1e-7)
    return replace(scores, outputs=outputs)
