"""FLTrust (Cao et al., "Byzantine-robust Federated Learning via Trust Bootstrapping")."""

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import (
    ALL_REFUSED,
    TOO_FEW_TO_HIDE,
    Context,
    LinearRule,
    Verdict,
    refuse,
)
from fedthorn.strategies.rules.geometry import norms

MOST_STRETCH = 1e30
"""Stretching an update by more would overflow float32."""
FEWEST_BUCKETS = 16
"""Of a sketch that must tell the length of a hidden update."""

POINTS_AWAY = Reason("points-away", "it points away from the server's own update")
TOO_SHORT = Reason("too-short", "it is too short to have a direction")


class FLTrust(LinearRule):
    """Updates rescaled to the server's own, and weighted by their cosine with it."""

    needs_reference = True

    @property
    def numbers(self) -> int:
        return 1 + FEWEST_BUCKETS

    def judge(self, updates: Aggregator, context: Context) -> Verdict:
        own = context.reference.step()
        measured = updates.measure([own.double()])  # in which no update overflows
        lengths, own_length = measured.lengths, float(own.norm())
        alignment = (
            (measured.products[:, 0] / (lengths * norms(own[None]))).nan_to_num(0).clamp(-1, 1)
        )
        too_short = lengths * MOST_STRETCH < own_length
        trust = alignment.clamp(min=0).where(~too_short, 0)
        reasons = refuse(trust == 0, POINTS_AWAY)
        reasons |= refuse(too_short, TOO_SHORT)
        if not trust.any():
            return Verdict(None, trust, reasons, {"cosine": alignment}, ALL_REFUSED)
        shares = trust / trust.sum()
        rescaled = (shares * own_length / lengths).where(trust > 0, 0)
        if not (capped := updates.capped(rescaled)).any():
            return Verdict(None, capped, reasons, {"cosine": alignment}, TOO_FEW_TO_HIDE)
        shares = (shares * capped / rescaled).nan_to_num(0)
        return Verdict(updates.weighted_sum(capped), shares, reasons, {"cosine": alignment})
