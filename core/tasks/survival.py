"""Time to an event, by Cox's partial likelihood. A label is (event, time), an output a log hazard.

The loss and the concordance are written here because torchsurv's take `exp` of the raw outputs,
which an attacker's update overflows, and hold all pairs of examples at once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.tasks.base import Figures, Labels, Resampler, Task
from fedthorn.core.tasks.concordance import concordance, pairs_of

RISK_GROUPS = ("low risk", "middle risk", "high risk")
CURVE_STEPS = 100
"""At most. Curves are given at round times, so that a report shows no one person's own."""


def cox(outputs: Tensor, labels: Tensor) -> Tensor:
    """The negative log partial likelihood within the batch, with Efron's ties.

    It is divided by the examples and not the events, since sites are weighted by their examples.
    """
    times, order = labels[:, 1].sort(descending=True, stable=True)
    risks, events = outputs.reshape(-1)[order].double(), labels[order, 0].long()
    _, tie, sizes = times.unique_consecutive(return_inverse=True, return_counts=True)
    last = sizes.cumsum(0)[tie] - 1

    def in_tie(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes)).index_add(0, tie, values)[tie]

    at_risk, so_far = risks.logcumsumexp(0)[last], events.cumsum(0)
    # Of d tied events, the k-th finds k / d of their hazard gone from those at risk.
    gone = events * (so_far[last] - so_far).double() / in_tie(events).clamp(min=1)
    left = at_risk + (-gone * in_tie(events * (risks - at_risk).exp())).log1p()
    return (events * (left - risks)).mean().to(outputs.dtype)


class Survival(Task):
    metrics = ("concordance",)
    label_form = "event and time"
    losses = {"cox": cox}
    logarithm_of = "a hazard"
    why_not_private = (
        "Cox's loss compares each example with the others in its batch, so no example has a "
        "gradient of its own to clip"
    )

    def __str__(self) -> str:
        return "survival"

    def strata(self, labels: Labels) -> Labels:
        return labels[:, 0].astype(np.int64)

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """Only differences between risks mean anything."""
        return (outputs.ravel() - taught.ravel()).var(correction=0)

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        risks = outputs.numpy().ravel()
        if not np.isfinite(risks).all():
            return None
        return concordance(pairs_of(risks, *labels.T), np.ones(len(risks)))

    def resampler(self, metric: str, outputs: Tensor, labels: Labels) -> Resampler:
        if not np.isfinite(risks := outputs.numpy().ravel()).all():
            return super().resampler(metric, outputs, labels)
        pairs = list(pairs_of(risks, *labels.T))
        return lambda rows: concordance(pairs, np.bincount(rows, minlength=len(risks)))

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        if not np.isfinite(risks := outputs.numpy().ravel()).all():
            return {}
        thirds = np.searchsorted(np.quantile(risks, [1 / 3, 2 / 3]), risks)
        times = _round_times(float(labels[:, 1].max()))
        groups = {
            RISK_GROUPS[n]: _kaplan_meier(labels[thirds == n], times) for n in np.unique(thirds)
        }
        return {"kaplan_meier": {"times": times, "groups": groups}}

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"prediction": outputs.ravel()}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        return {"prediction": self.answers(outputs)["prediction"].numpy()}

    def flipped(self, labels: Tensor) -> Tensor:
        """All have the event, and those who were followed longest have it first."""
        return torch.stack([torch.ones_like(labels[:, 0]), 1 / (1 + labels[:, 1])], 1)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return like[torch.randperm(len(like), generator=generator).to(like.device)]


def _round_times(longest: float) -> list[float]:
    """From 0 to the first that is not below `longest`."""
    least = (longest or 1) / CURVE_STEPS
    step = min(s for n in (1, 2, 5, 10) if (s := n * 10 ** np.floor(np.log10(least))) >= least)
    return [float(f"{n * step:.6g}") for n in range(int(np.ceil(longest / step)) + 1)]


def _kaplan_meier(labels: Labels, times: list[float]) -> Figures:
    from scipy import stats

    events, durations = labels.T
    estimate = stats.ecdf(stats.CensoredData.right_censored(durations, events == 0)).sf
    steps = np.array(times, labels.dtype)  # so that 0.1 is the same number in both
    at_risk = len(labels) - np.sort(durations).searchsorted(steps)
    is_followed = np.r_[True, steps[:-1] < durations.max()]
    shares = zip(estimate.evaluate(steps).tolist(), is_followed, strict=True)
    return {
        "examples": len(labels),
        "events": int(events.sum()),
        "at_risk": at_risk.tolist(),
        "survival": [round(share, 4) if followed else None for share, followed in shares],
    }
