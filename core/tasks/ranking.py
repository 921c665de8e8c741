"""How well scores rank the examples of one class above the rest."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ranking:
    """For each distinct score, from the highest: the examples with at least that score.

    One sort serves every metric here, which makes them quick enough to bootstrap.
    """

    scores: NDArray[Any]
    hits: NDArray[Any]
    false_alarms: NDArray[Any]

    @classmethod
    def of(cls, scores: NDArray[Any], wanted: NDArray[np.bool_]) -> Self:
        order = np.argsort(-scores)
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits = wanted[order].cumsum()[ends]
        return cls(scores[order][ends], hits, ends + 1 - hits)

    def auroc(self) -> float:
        area = np.trapezoid(np.r_[0, self.hits], np.r_[0, self.false_alarms])
        return float(area / self.hits[-1] / self.false_alarms[-1])

    def average_precision(self) -> float:
        precision = self.hits / (self.hits + self.false_alarms)
        return float(np.diff(self.hits, prepend=0) @ precision / self.hits[-1])

    def best_threshold(self, metric: str) -> float:
        """Halfway between the last score that is called positive and the next."""
        hits, false_alarms = self.hits, self.false_alarms
        merit = {
            "f1": hits / (hits + false_alarms + hits[-1]),
            "balanced_accuracy": hits / hits[-1] - false_alarms / false_alarms[-1],
        }
        best = int(merit[metric].argmax())
        return float(np.r_[self.scores, 0][best : best + 2].mean())
