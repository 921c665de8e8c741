"""Measuring a run's models: on the test set for the record, and on held-out data for choices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.splits import Splits
from fedthorn.core.tasks.base import Figures
from fedthorn.core.training.clean_model import clean_model
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.scoring import Scores
from fedthorn.core.training.weights import Weights
from fedthorn.server.predecessor import Predecessor
from fedthorn.server.records import Record, Sample, Samples
from fedthorn.strategies.reference import warn_if_thin

Models = Mapping[str, tuple[Learner, Weights]]


@dataclass(frozen=True)
class Measured:
    """One model's outputs, and the figures of the attacks on it."""

    test: Scores
    validation: Scores | None
    attacks: Figures


class Evaluator:
    def __init__(
        self, scenario: Scenario, splits: Splits, overall: Callable[[Sequence[Figures]], Figures]
    ) -> None:
        """`overall` gives the run's figures from those of its models."""
        self.select, self.splits, self.overall = scenario.select, splits, overall
        task = splits.schema.task
        self.metric = task.default_metric if self.select.metric == "auto" else self.select.metric
        if self.metric not in (known := [*task.metrics, "loss"]):
            raise Problems(
                ("select.metric", f"this data has {', '.join(known)}, not {self.metric}")
            )
        if self.select.threshold and not task.has_threshold:
            raise Problems(("select.threshold", f"needs two classes, not {task}"))
        if self.select.needs_held_out_data:
            self._check_held_out()
        self.scenario, self._pool = scenario, splits.train if len(splits.train) else splits.test
        self.attacks = []
        sections = ["attack", *(f"attack.also.{label}" for label in scenario.attack.also)]
        for section, group in zip(sections, scenario.attack.groups, strict=False):
            try:
                self.attacks.append(attack := group.build().prepared(scenario, self._pool))
                attack.check(splits.schema)
            except Problems as error:  # an attack does not know under which key it was given
                raise error.moved("attack", section) from None
        self.predecessor = Predecessor.of(scenario, splits)

    @property
    def start_sha256(self) -> str | None:
        return self.predecessor.sha256 if self.predecessor else None

    def measure(self, models: Models) -> dict[str, Measured]:
        return {name: self._measure(*model) for name, model in models.items()}

    def record(self, measured: Mapping[str, Measured], *, in_full: bool = False) -> Record:
        """The run's figures, with each model's under `models` if there are several."""

        def figures(scores: Scores) -> Figures:
            threshold = {"threshold": scores.task.threshold} if self.select.threshold else {}
            return (scores.in_full(self.metric) if in_full else scores.figures()) | threshold

        record = self._merged({n: figures(one.test) | one.attacks for n, one in measured.items()})
        if held_out := {
            n: figures(one.validation) for n, one in measured.items() if one.validation
        }:
            record["validation"] = self._merged(held_out)
        return {"metric": self.metric} | record

    def baseline(self, measured: Mapping[str, Measured]) -> Record:
        """The attacks' own figures on a clean model, whose mistakes also count as successes."""
        if not any(one.attacks for one in measured.values()):
            return {}
        clean = clean_model(self.scenario, self._pool, "baseline")
        return {"clean_model": self._attack_figures(clean)}

    def beside_predecessor(self, measured: Mapping[str, Measured]) -> Record:
        if self.predecessor is None:
            return {}
        tests = {name: one.test for name, one in measured.items()}
        return {"from_run": self.predecessor.beside(tests, self.metric)}

    def samples(
        self, measured: Mapping[str, Measured], personal: Mapping[int, Scores] | None = None
    ) -> Samples:
        """A comparison pairs them, to tell a real gain from chance.

        `personal` has each site's own model on its part, for those that do not use the shared one.
        """
        parts = {
            str(site): rows for site, rows in enumerate(self.splits.tests_by_site()) if len(rows)
        }

        def sampled(scores: Scores) -> Sample:
            value, resampled = scores.metric(self.metric), scores.resampled(self.metric)
            return Sample(value=value, examples=len(scores.labels), resampled=resampled)

        def of_model(name: str, test: Scores) -> dict[str, Sample]:
            own = {
                site: rows
                for site, rows in parts.items()
                if name == f"site-{site}" or not name.startswith("site-")
            }
            return {"all": sampled(test)} | {
                site: sampled(test.at(rows)) for site, rows in own.items()
            }

        models = {name: of_model(name, one.test) for name, one in measured.items()}
        if personal is not None:
            own = {str(site): sampled(scores) for site, scores in personal.items()}
            models["personal"] = {site: own.get(site) or models["model"][site] for site in parts}
        return Samples(metric=self.metric, models=models)

    @torch.no_grad()
    def _measure(self, learner: Learner, weights: Weights) -> Measured:
        splits, validation, threshold = self.splits, None, None
        if len(splits.validation):
            validation = Scores.of(learner, weights, splits.validation)
        if validation and (metric := self.select.threshold):
            threshold = validation.task.best_threshold(
                metric, validation.outputs, validation.labels
            )
            validation = replace(validation, task=replace(validation.task, threshold=threshold))
        test = Scores.of(learner, weights, splits.test, threshold)
        return Measured(test, validation, self._attack_figures(learner))

    @torch.no_grad()
    def _attack_figures(self, learner: Learner) -> Figures:
        splits = self.splits
        figures: Figures = {}
        for attack in self.attacks:  # where two give the same figure, the higher counts
            batches = splits.test.in_order(learner.chunk, learner.device)
            for name, value in attack.measure(learner.forward, batches, splits.schema).items():
                figures[name] = max(value, figures.get(name, value))
        return figures

    def _merged(self, by_model: Mapping[str, Figures]) -> Record:
        models = {} if list(by_model) == ["model"] else {"models": dict(by_model)}
        return self.overall(list(by_model.values())) | models

    def _check_held_out(self) -> None:
        held_out = self.splits.validation
        warn_if_thin(held_out, "validation")
        if held_out.schema.classes and held_out.labels.min() == held_out.labels.max():
            cure = "give data.validation, or a larger data.validation_size or reference set"
            raise Problems(("select", f"the held-out data has only one class to choose by: {cure}"))
