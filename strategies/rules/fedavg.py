"""FedAvg (McMahan et al.): the mean, weighted by the clients' numbers of examples."""

import math
from statistics import median

import torch
from pydantic import Field

from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import Context, LinearRule, Verdict


class FedAvg(LinearRule):
    """The mean of the updates, weighted by size. It defends against nothing."""

    weighted: bool = True
    """Weigh each update by the number of examples that its client claims."""
    cap: float | None = Field(None, ge=1)
    """With `weighted`, no claim counts for more than this many times the median claim."""

    def judge(self, updates: Aggregator, context: Context) -> Verdict:
        claims = [count for count in context.counts if count]
        if not (self.weighted and claims):
            return Verdict.mix(updates)
        typical = median(claims)
        counts = torch.tensor([typical if count is None else count for count in context.counts])
        return Verdict.mix(updates, counts.double().clamp(max=(self.cap or math.inf) * typical))
