"""Thorn's round: test, remember, mix, disarm, and brake."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat

from fedthorn.core.config.scenario import Share
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule, Verdict, refuse
from fedthorn.strategies.rules.geometry import cosines, norms
from fedthorn.strategies.rules.thorn.brake import sets_back
from fedthorn.strategies.rules.thorn.erosion import erosion
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.mixing import FIT_STEPS, fitted, seats
from fedthorn.strategies.rules.thorn.reliance import held_out, reliance, remember
from fedthorn.strategies.rules.thorn.triggers import disarmed

DAMAGING = "it undoes what the model knows, as false labels or noise would"
TOO_LONG = "it is far longer than training could make it"
MOSTLY_DAMAGING = "most of its recent uploads did damage"
NOT_HELPING = "its uploads have not helped on the reference set lately"
SET_BACK = "the step would have raised the loss on the reference set too far"

EROSION_BATCH, HELP_BATCH = 250, 500
"""The most reference examples that a round's updates are tested on."""
ALWAYS_TOLERATED = 0.1
"""Erosion below this is never struck."""
LENIENCE = 2.25
"""The tolerance grows by this factor for a model that knows nothing, of which more is undone."""
ABSURD_LENGTH = 20
"""An update this many times as long as one trained on shuffled labels is struck."""


class Thorn(Rule):
    """Needs no honest majority: trust is earned on the reference set, and backdoors are cut out."""

    needs_reference = True
    remembers_clients = True

    tolerance: PositiveFloat = 0.35
    """An update may undo this share of what training on shuffled labels undoes."""
    length: PositiveFloat = 0.4
    """Updates are shortened to this share of the length of one trained on shuffled labels."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The momentum that the clients' mixed update gets."""
    server_share: Share = 0.25
    """The least part of the server's own step that is taken. It is 1 when no client is trusted."""
    trigger_size: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share of an image's pixels that the search for a backdoor's trigger may change."""
    without: Literal[
        "nothing", "hold-out", "erosion", "credit", "clip", "seats", "fit", "triggers", "brake"
    ] = "nothing"
    """One of Thorn's steps to leave out, for an ablation."""

    @property
    def fewest_updates(self) -> int:
        return 0

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        reference, state = context.reference, context.state
        split = self.without != "hold-out"
        judging_set, training_set = held_out(reference, state) if split else (reference, reference)
        own, false = training_set.step(), reference.step(shuffled=True)
        # Not the median length, which a majority could shrink until nothing is learnt.
        longest = self.length * float(false.norm())

        damage = self._damage(updates, false, judging_set)
        slope = judging_set.gradient(torch.zeros_like(own), judging_set.sample(HELP_BATCH, "help"))
        helps = cosines(updates, -slope)
        # With two classes, noise has an even chance of setting them further apart.
        absurd = (norms(updates) > ABSURD_LENGTH * false.norm()) & (self.without != "clip")
        struck = ~(damage < 1) | absurd
        ledger = Ledger.read(state, context.clients).after(struck, helps)
        ledger.write(state, context.clients)

        trust = torch.ones_like(helps) if self.without == "credit" else ledger.trust
        reasons = refuse(trust == 0, NOT_HELPING) | refuse(ledger.flagged, MOSTLY_DAMAGING)
        reasons |= refuse(struck, DAMAGING) | refuse(absurd, TOO_LONG)

        sound = ~(struck | ledger.flagged)
        parts = updates[sound] if self.without == "clip" else _clipped(updates[sound], longest)
        places = torch.ones(len(parts)) if self.without == "seats" else seats(parts)
        remember(state, places, trust[sound])
        relied = reliance(state)
        influence = relied * places * trust[sound]

        own *= max(self.server_share, 1 - relied)
        velocity = self.momentum * state.get("velocity", torch.zeros_like(own))
        shares = torch.zeros_like(trust)
        if influence.any():
            steps = 0 if self.without == "fit" else FIT_STEPS
            coefficients = fitted(parts, influence.to(parts), velocity + own, judging_set, steps)
            velocity += coefficients @ parts
            shares[sound] = torch.nn.functional.normalize(coefficients.double(), p=1, dim=0)
        state["velocity"] = velocity

        update = velocity + own
        if self.without != "triggers":
            # Cuts cost a little accuracy, and without clients there is nothing to cut.
            update = disarmed(update, reference, state, self.trigger_size, relied * longest)
        scores = {"damage": damage, "help": helps, "credit": ledger.credit}
        # On examples that the server trains on, any step but its own would look like a setback.
        guarded = relied and judging_set is not reference and self.without != "brake"
        if guarded and sets_back(update, judging_set):
            state["velocity"] = torch.zeros_like(own)
            return Verdict(None, None, reasons, scores, SET_BACK, ledger.standings)
        return Verdict(update, shares, reasons, scores, standings=ledger.standings)

    def _damage(
        self, updates: torch.Tensor, false: torch.Tensor, reference: Reference
    ) -> torch.Tensor:
        """Each update's erosion, as a share of the most that is tolerated."""
        if self.without == "erosion":
            return torch.zeros(len(updates), dtype=torch.float64)
        inputs, labels = reference.sample(EROSION_BATCH, "erosion")
        with torch.no_grad():
            before = reference.model()(inputs)
            by_false, *by_clients = (
                erosion(reference.task, before, reference.model(update)(inputs), labels)
                for update in (false, *updates)
            )
        tolerance = self.tolerance * max(1.0, LENIENCE * reference.task.ignorance(before, labels))
        limit = max(ALWAYS_TOLERATED, tolerance * min(1.0, by_false))
        return torch.tensor(by_clients, dtype=torch.float64) / limit


def _clipped(updates: torch.Tensor, longest: float) -> torch.Tensor:
    factors = (longest / norms(updates)).nan_to_num(1).clamp(max=1)
    return updates * factors.to(updates)[:, None]
