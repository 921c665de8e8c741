"""Purifying a run's models."""

import time
from collections.abc import Callable

import numpy as np

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.checks import check_inputs, log_findings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.splits import Splits
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import result_models
from fedthorn.server.evaluation import Models
from fedthorn.server.purify.distillation import Distillation, training_for
from fedthorn.server.records import Record

Progress = Callable[[int, int], None]
"""Is told how many steps are done, and of how many."""
MAX_COST = 2.0


class Purifier:
    """Making one opens its data, so that a mistake there shows before the run."""

    def __init__(self, scenario: Scenario, splits: Splits, progress: Progress) -> None:
        self.scenario, self.schema, self.progress = scenario, splits.schema, progress
        self.max_cost = MAX_COST if scenario.purify.max_cost is None else scenario.purify.max_cost
        # A rule that has no use for the reference set leaves all of it to `select`.
        all_taken = splits.validation_is_reference and not len(splits.reference)
        self.labelled = splits.validation if all_taken else splits.reference
        self.unlabelled = self._opened(scenario.purify.unlabelled)
        if not len(self.labelled) + len(self.unlabelled):
            cure = "this run has no reference set, so give unlabelled data"
            raise Problems(("purify.unlabelled", f"clean inputs are needed: {cure}"))

    def __call__(self, models: Models) -> tuple[Models, Record]:
        """The fresh models, and what went into them."""
        scenario, started, done = self.scenario, time.perf_counter(), 0
        settings = training_for(scenario)

        def on_steps(steps: int) -> None:
            nonlocal done
            self.progress(done := done + steps, settings.steps * len(models))

        distil = Distillation(
            self.labelled, self.unlabelled, settings, scenario.secret_seed, on_steps
        )
        fresh = {}
        on_steps(0)
        for name, network in result_models(scenario, self.schema).items():
            teacher, weights = models[name]
            teacher.write(weights)
            pupil = Learner.of(network, self.schema, scenario.train)
            fresh[name] = pupil, distil(teacher, pupil)
        facts = {"reference": len(self.labelled), "unlabelled": len(self.unlabelled)}
        seconds = time.perf_counter() - started
        return fresh, facts | {"steps": settings.steps, "seconds": seconds}

    def _opened(self, location: str | None) -> Examples:
        if location is None:
            return self.labelled.subset(np.arange(0))
        raw = open_to_predict(location, self.schema, "train", self.scenario.data)
        labels = np.zeros(len(raw.row_names()))
        examples = Examples.of(raw.inputs(self.schema), labels, self.schema)
        log_findings(check_inputs(examples, raw.origin))
        return examples
