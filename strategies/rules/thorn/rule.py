"""Thorn's round: test, weigh, brake, train on, and disarm."""

from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.config.scenario import ServerSettings, Share
from fedthorn.core.log import log
from fedthorn.strategies import optimizers
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.rules.thorn.brake import kept_by_brake
from fedthorn.strategies.rules.thorn.copies import shares_of_copies
from fedthorn.strategies.rules.thorn.harm import HarmTest
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, z_scores
from fedthorn.strategies.rules.thorn.ledger import Ledger, clients_seen
from fedthorn.strategies.rules.thorn.server import LEARNT_BY_HEART, Server
from fedthorn.strategies.rules.thorn.sizes import claimed_counts, size_weights, work_by_size
from fedthorn.strategies.rules.thorn.triggers import disarmed
from fedthorn.strategies.state import State
from fedthorn.strategies.transforms.clip import Clip

LONGEST = 2.0
"""Updates are shortened to this multiple of the length that training explains."""
CUT_LENGTH = 0.4
"""The longest cut at a trigger, as a share of the update from flipped labels."""
RETIRED = ("tolerance", "length", "server_share")

Step = Literal[
    "erosion", "size", "seats", "credit", "clip", "brake", "server", "hold-out", "triggers", "fit"
]


class Thorn(Rule):
    """The plain mean until the reference set gives evidence of harm. Needs no honest majority."""

    needs_reference = True
    remembers_clients = True

    tolerance: PositiveFloat = 0.35
    """No longer acts."""
    length: PositiveFloat = 0.4
    """No longer acts."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The most momentum. It is the share of the clients that a round leaves out, up to this."""
    server_share: Share = 0.25
    """No longer acts."""
    trigger_size: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share of an image's pixels that the search for a backdoor's trigger may change."""
    without: Literal["nothing"] | Step = "nothing"
    """One part of Thorn to leave out, for an ablation."""

    @property
    def fewest_updates(self) -> int:
        return 0

    @property
    def notices(self) -> list[str]:
        idle = [key for key in RETIRED if getattr(self, key) != Thorn.model_fields[key].default]
        idle += ['without = "fit"'] * (self.without == "fit")
        return [f"Thorn's {key} no longer acts, and can be left out" for key in idle]

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        reference, state = context.reference, context.state
        _forget_first_release(state)
        server = Server(reference, state, holds_out=self.without != "hold-out")
        if not len(updates):
            return Verdict(server.step(0 * reference.weights.vector, server.share_after(0)))

        judge, flipped = Judge(reference, server.judging_examples), reference.flipped_step()
        changes = [judge.change(update) for update in updates]
        counts = claimed_counts(context.counts, len(updates), reference)
        stretch = _stretch(updates, changes, flipped, judge, state)
        test = HarmTest(judge, flipped, counts, work_by_size(counts, reference).clamp(min=stretch))
        reasons, harm = test(updates, changes)
        if self.without == "erosion":
            reasons = {}
        refused = torch.tensor([row in reasons for row in range(len(updates))])

        scales = self._shortening(updates, float(test.work.max() * flipped.norm()))
        for row in ((scales < 1) & ~refused).nonzero().ravel().tolist():
            changes[row] = judge.change(scales[row].to(updates) * updates[row])
        helps = torch.stack([judge.helps(change) for change in changes])
        ledger = Ledger.read(state, context.clients, len(judge))
        ledger = ledger.after(refused, (helps * scales.where(refused, 1)[:, None]).nan_to_num(0))
        ledger.write(state, context.clients)
        for row in ledger.flagged.nonzero().ravel().tolist():
            share = ledger.refusals[row] / ledger.uploads[row]
            reasons.setdefault(row, f"{share:.0%} of its recent uploads did harm")

        credit = self._credit(updates, changes, judge, ledger, ~(refused | ledger.flagged))
        weights = credit if self.without == "size" else credit * size_weights(counts)
        absent = min(self.momentum, 1 - len(updates) / clients_seen(state))
        # Momentum brings the examples of several rounds' clients into one step.
        examples = credit * server.credited(counts) / (1 - absent)
        theirs = 1 - server.share_beside(float(examples.sum()))
        shares = theirs * normalize(weights, p=1, dim=0)
        carried = theirs * absent
        momentum = partial(
            optimizers.momentum, ServerSettings(optimizer="momentum", momentum=carried)
        )
        if self.without != "brake":
            drift, _ = momentum(torch.zeros_like(flipped), state)
            start = judge.change(drift) if carried else torch.zeros_like(judge.outputs)
            kept = kept_by_brake(shares, changes, start, judge)
            shares, examples = kept * shares, kept * examples

        servers = server.share_after(float(examples.sum()))
        update, _ = momentum((shares * scales).to(updates) @ updates, state)
        update = state["velocity"] = update * (1 - servers) / max(theirs, 1 - servers, 1e-12)
        if self.without != "triggers":
            # Cuts cost a little accuracy, and without clients there is nothing to cut.
            reach = (1 - servers) * CUT_LENGTH * float(flipped.norm())
            update = disarmed(update, reference, state, self.trigger_size, reach)
        if self.without != "server":
            update = update + server.step(update, servers)

        scores = {"harm": harm, "help": z_scores(ledger.helps), "trust": ledger.trust}
        shares = normalize(shares, p=1, dim=0)
        return Verdict(update, shares, reasons, scores, standings=ledger.standings(test.can_tell()))

    def _credit(
        self, updates: Tensor, changes: list[Tensor], judge: Judge, ledger: Ledger, accepted: Tensor
    ) -> Tensor:
        """How fully each update counts, from 0 to 1."""
        lowers_loss = torch.stack([judge.gains(change).mean() > 0 for change in changes])
        factors = {
            "credit": ledger.trust,
            "seats": shares_of_copies(updates, accepted, lowers_loss),
        }
        factors.pop(self.without, None)
        return torch.stack([accepted.double(), *factors.values()]).prod(0)

    def _shortening(self, updates: Tensor, explained: float) -> Tensor:
        if self.without == "clip" or not 0 < explained < torch.inf:
            return torch.ones(len(updates), dtype=torch.float64)
        return Clip(norm=LONGEST * explained).mixing(updates, seed=0).diagonal()


def _stretch(
    updates: Tensor, changes: list[Tensor], flipped: Tensor, judge: Judge, state: State
) -> float:
    """How much further than the server the clients train, where their counts do not tell.

    It takes a round in which even the shortest update was that much longer, and helped.
    """
    length, row = norms(updates).min(0)
    known = state.get("stretch", torch.tensor(1.0).double())
    if known < (ratio := length / flipped.norm()) < torch.inf:
        helped = z_scores(judge.gains(changes[row])) > EVIDENCE
        known = state["stretch"] = ratio if helped else known
    return float(known)


def _forget_first_release(state: State) -> None:
    if "ledger" not in state:
        return
    log.warning(
        "Thorn has changed since this run was saved. The run goes on from its model under the "
        "new rule, which judges each client afresh."
    )
    for key in ("ledger", "clients", "trust", "rounds", "velocity"):
        state.pop(key, None)
    state["taught"] = torch.tensor(LEARNT_BY_HEART)
