"""How good a model's outputs are on some examples, and how sure that figure is."""

from dataclasses import dataclass, replace

from torch import Tensor

from fedthorn.core.data.clusters import Clusters
from fedthorn.core.data.examples import Examples, as_targets
from fedthorn.core.data.sources import Rows
from fedthorn.core.metrics import METRICS, interval, wilson_interval
from fedthorn.core.seeds import numpy_generator
from fedthorn.core.tasks.base import Figures, Labels, Loss, Resampler, Task, finite
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights

RESAMPLES = 400
MOST_BOOTSTRAPPED_VALUES = 50_000
"""A test set with more outputs than this is not small, and gets no interval."""
FEWER_DRAWN = 3
"""Drawing this many fewer units than there are widens an interval as Student's t would."""


@dataclass(frozen=True)
class Scores:
    outputs: Tensor
    labels: Labels
    task: Task
    loss: Loss
    clusters: Rows | None = None

    @classmethod
    def of(
        cls, learner: Learner, weights: Weights, examples: Examples, threshold: float | None = None
    ) -> "Scores":
        task = replace(examples.schema.task, threshold=threshold)
        outputs = learner.outputs(weights, examples)
        return cls(outputs, examples.labels, task, learner.loss, examples.clusters)

    def at(self, rows: Rows) -> "Scores":
        clusters = None if self.clusters is None else self.clusters[rows]
        return replace(
            self, outputs=self.outputs[rows], labels=self.labels[rows], clusters=clusters
        )

    def metric(self, name: str) -> float | None:
        if name == "loss":
            return finite(self.loss(self.outputs, as_targets(self.labels)).item())
        return self.task.score(name, self.outputs, self.labels)

    def figures(self) -> Figures:
        """Every metric. One that is undefined or not finite is `None`."""
        return {name: self.metric(name) for name in (*self.task.metrics, "loss")}

    def in_full(self, metric: str) -> Figures:
        """Every metric, the task's details, and a 95% interval for the one that leads."""
        figures = self.figures() | self.task.details(self.outputs, self.labels)
        samples = self.resampled(metric)
        if (ends := interval(samples)) and METRICS[metric].is_a_share:
            low, high = wilson_interval(figures[metric], samples, len(self._units()))
            ends = [min(ends[0], low), max(ends[1], high)]
        return figures | {"examples": len(self.labels), "interval": ends}

    def difference(self, other: "Scores") -> float | None:
        """The share of the decisions in which another model differs, where there are classes."""
        ours, theirs = (one.task.decisions(one.outputs) for one in (self, other))
        return None if ours is None else float((ours != theirs).mean())

    def resampled(self, metric: str) -> list[float | None]:
        """The metric on bootstrap samples. All models get the same ones, so they can be paired."""
        units, generator = self._units(), numpy_generator(0, "bootstrap")
        count = len(units)
        if self.outputs.numel() > MOST_BOOTSTRAPPED_VALUES or count <= FEWER_DRAWN:
            return []
        draws = (generator.integers(count, size=count)[FEWER_DRAWN:] for _ in range(RESAMPLES))
        return [*map(self._resampler(metric), map(units.rows, draws))]

    def _resampler(self, metric: str) -> Resampler:
        if metric == "loss":
            return lambda rows: self.at(rows).metric(metric)
        return self.task.resampler(metric, self.outputs, self.labels)

    def _units(self) -> Clusters:
        return Clusters.of(self.clusters, len(self.labels))
