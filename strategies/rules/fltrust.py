"""FLTrust (Cao et al., "Byzantine-robust Federated Learning via Trust Bootstrapping")."""

from __future__ import annotations

from fedthorn.core.lazy import torch
from fedthorn.strategies.rules.base import ALL_REFUSED, Context, Rule, Verdict, refuse
from fedthorn.strategies.rules.geometry import cosines, norms


class FLTrust(Rule):
    """Updates rescaled to the server's own, and weighted by their cosine with it."""

    needs_reference = True

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        own = context.reference.step()
        alignment = cosines(updates, own)
        trust = alignment.clamp(min=0)
        reasons = refuse(trust == 0, "it points away from the server's own update")
        if not trust.any():
            return Verdict(None, trust, reasons, {"cosine": alignment}, ALL_REFUSED)
        shares = trust / trust.sum()
        rescaled = (shares * own.norm() / norms(updates)).where(trust > 0, 0)
        return Verdict(rescaled.to(updates) @ updates, shares, reasons, {"cosine": alignment})
