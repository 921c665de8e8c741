"""The metrics that a run can lead with, and how each is shown. The tasks compute them."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import pvariance, quantiles
from typing import Any


@dataclass(frozen=True)
class Metric:
    title: str
    style: str
    """How a value is formatted."""
    higher_is_better: bool = True

    @property
    def is_a_share(self) -> bool:
        """Whether it lies from 0 to 1, as all but the errors do."""
        return self.higher_is_better

    @property
    def in_percent(self) -> bool:
        return self.style.endswith("%")

    @property
    def heading(self) -> str:
        return f"{self.title}, %" if self.in_percent else self.title

    def scaled(self, value: float) -> float:
        """In the unit of `heading`."""
        return 100 * value if self.in_percent else value

    def text(self, value: float | None) -> str:
        return "undefined" if value is None else format(value, self.style)

    def bare(self, value: float, sign: str = "") -> str:
        """A value as it stands under `heading`."""
        return format(value, sign + self.style).removesuffix("%")

    def span(self, ends: Sequence[float] | None) -> str:
        """An interval of a difference, if there is one."""
        return " to ".join(self.bare(end, "+") for end in ends or ())

    def merit(self, value: float) -> float:
        """The value, or its negative where lower is better."""
        return value if self.higher_is_better else -value

    def sign(self, ends: Sequence[float]) -> int:
        """1 if an interval of a difference shows a gain, -1 if a loss, and else 0."""
        merits = [*map(self.merit, ends)]
        return (min(merits) > 0) - (max(merits) < 0)

    def points_lost(self, before: float, after: float) -> float:
        """A point is 0.01 of a share, or 2% of an error."""
        point = 0.01 if self.is_a_share else max(0.02 * abs(before), sys.float_info.epsilon)
        return (self.merit(before) - self.merit(after)) / point


METRICS = {
    "accuracy": Metric("accuracy", ".1%"),
    "balanced_accuracy": Metric("balanced accuracy", ".1%"),
    "auroc": Metric("AUROC", ".3f"),
    "average_precision": Metric("average precision", ".3f"),
    "f1": Metric("F1", ".3f"),
    "dice": Metric("Dice", ".3f"),
    "iou": Metric("IoU", ".3f"),
    "concordance": Metric("concordance", ".3f"),
    "deviance": Metric("Poisson deviance", ".4g", higher_is_better=False),
    "rmse": Metric("RMSE", ".4g", higher_is_better=False),
    "perplexity": Metric("perplexity", ".4g", higher_is_better=False),
    "loss": Metric("loss", ".4g", higher_is_better=False),
}
OF_ATTACKS = {
    "backdoor_success": Metric("backdoor success", ".1%", higher_is_better=False),
    "flip_success": Metric("flip success", ".1%", higher_is_better=False),
}
SHOWN = METRICS | OF_ATTACKS
"""All the figures that tables and plots can show."""


def leading_metric(figures: Mapping[str, Any]) -> str:
    """The one that a record or a summary names. Those of format 1 name none."""
    return str(figures.get("metric") or ("rmse" if "rmse" in figures else "accuracy"))


def interval(resampled: Iterable[float | None]) -> list[float] | None:
    """The middle 95% of a metric's values on bootstrap samples."""
    if len(defined := [value for value in resampled if value is not None]) < 2:
        return None
    cuts = quantiles(defined, n=40, method="inclusive")
    return [cuts[0], cuts[-1]]


def paired_interval(
    ours: Iterable[float | None], theirs: Iterable[float | None]
) -> list[float] | None:
    """Of one model's metric less another's, on the same bootstrap samples."""
    pairs = zip(ours, theirs, strict=True)
    return interval(one - other for one, other in pairs if one is not None and other is not None)


def wilson_interval(share: float, resampled: Iterable[float | None], units: int) -> list[float]:
    """Wilson's 95% interval, for as many independent cases as would vary so much.

    Bootstrap samples alone are too sure of a high score on few cases: on a flawless test set
    they do not vary at all.
    """
    variance = pvariance([value for value in resampled if value is not None])
    cases = share * (1 - share) / variance if variance and 0 < share < 1 else units
    pull = 1.96**2 / cases
    half = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return [min(1.0, max(0.0, (share + pull / 2 + side * half) / (1 + pull))) for side in (-1, 1)]
