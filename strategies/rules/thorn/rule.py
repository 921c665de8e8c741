"""Thorn's round: refuse, weigh, brake, disarm, and train on."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.config.sections import ServerSettings
from fedthorn.core.log import log
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies import optimizers
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.rules.thorn.brake import kept_by_brake
from fedthorn.strategies.rules.thorn.copies import copies_among, shares_of_copies
from fedthorn.strategies.rules.thorn.erasure import erased
from fedthorn.strategies.rules.thorn.floor import ALONE, floored, note_help
from fedthorn.strategies.rules.thorn.harm import HarmTest
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, z_scores
from fedthorn.strategies.rules.thorn.ledger import Ledger, clients_seen
from fedthorn.strategies.rules.thorn.lengths import proven_work, shortening, work_by_size
from fedthorn.strategies.rules.thorn.patterns import Screening, screened
from fedthorn.strategies.rules.thorn.server import LEARNT_BY_HEART, Server
from fedthorn.strategies.rules.thorn.sizes import claimed_counts, size_weights
from fedthorn.strategies.rules.thorn.triggers import disarmed
from fedthorn.strategies.state import State

CUT_LENGTH = 0.4
"""The longest cut at a trigger, as a share of the update from flipped labels."""
FEWEST_VARIED = 3

Step = Literal[
    "erosion",
    "size",
    "seats",
    "credit",
    "clip",
    "brake",
    "server",
    "hold-out",
    "floor",
    "imprints",
    "triggers",
]


@dataclass(frozen=True)
class Assessment:
    """What Thorn makes of each of a round's updates."""

    screening: Screening
    changes: list[Tensor]
    """What it does to the outputs, once it is shortened."""
    scales: Tensor
    """What shortens it."""
    credit: Tensor
    """How fully it counts, from 0 to 1."""
    best_trust: float
    reasons: dict[int, Reason]
    scores: dict[str, Tensor]
    standings: list[str]


class Thorn(Rule):
    """The plain mean until the reference set gives evidence of harm. Needs no honest majority."""

    needs_reference = True
    remembers_clients = True

    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The most momentum. It is the share of the clients that a round leaves out, up to this."""
    trigger_size: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share of an image's pixels that the search for a backdoor's trigger may change."""
    without: Literal["nothing"] | Step = "nothing"
    """One part of Thorn to leave out, for an ablation."""

    @property
    def fewest_updates(self) -> int:
        return 0

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        reference, state = context.reference, context.state
        _forget_first_release(state)
        idle = self._idle_parts(reference) if len(updates) else {self.without}
        server = Server(reference, state, "server" not in idle, "hold-out" not in idle)
        if not len(updates):
            return Verdict(server.step(0 * reference.weights.vector, server.share_after(0)))

        judge = Judge(reference, server.judging_examples)
        counts = claimed_counts(context.counts, len(updates), reference)
        found = self._assess(updates, counts, judge, context)
        note_help(server, found.scores["help"].where(found.credit > 0, 0))
        if ALONE in state:
            found = replace(found, credit=0 * found.credit)
        update, shares, servers_share = self._mean(counts, found, judge, server)
        if "imprints" not in idle and servers_share < 1:
            update = erased(update, server)
        if "triggers" not in idle:
            # Cuts cost a little accuracy, and without clients there is nothing to cut.
            reach = (1 - servers_share) * CUT_LENGTH * float(reference.flipped_step().norm())
            update = disarmed(update, reference, state, self.trigger_size, reach)
        update = update + server.step(update, servers_share)
        if server.trains and "floor" not in idle and servers_share < 1:
            update = floored(update, server)
        return Verdict(update, shares, found.reasons, found.scores, standings=found.standings)

    def _idle_parts(self, reference: Reference) -> set[str]:
        """Sampling error cannot show a class that is missing, so such a set gives no evidence."""
        one_sided = reference.varied_examples < FEWEST_VARIED
        return {self.without, *(("credit", "brake", "server") if one_sided else ())}

    def _assess(
        self, updates: Tensor, counts: Tensor, judge: Judge, context: Context
    ) -> Assessment:
        reference, state = context.reference, context.state
        idle = self._idle_parts(reference)
        flipped, changes = reference.flipped_step(), [judge.change(update) for update in updates]
        lengths, falls = norms(updates), torch.stack([*map(judge.gains, changes)])
        work = work_by_size(counts, reference).clamp(proven_work(lengths, changes, judge, state))
        test = HarmTest(judge, flipped, counts, work)
        reasons, harm = test(updates, lengths, changes, falls)
        copies, screening = copies_among(updates), Screening(updates)
        if "imprints" not in idle:
            screening = screened(updates, copies.sum(1) > 1, counts, work, context)
        reasons = screening.reasons | ({} if "erosion" in idle else reasons)
        refused = torch.tensor([row in reasons for row in range(len(updates))])

        explained = work * (torch.inf if "clip" in idle else float(flipped.norm()))
        scales = shortening(screening.lengths(lengths), explained)
        for row in {*(scales < 1).nonzero().ravel().tolist(), *screening.cut} - reasons.keys():
            changes[row] = judge.change(scales[row].to(updates) * screening.row(row))
            falls[row] = judge.gains(changes[row])

        # Refused updates were not run again, so their effect is scaled down instead.
        helps = torch.stack([*map(judge.helps, changes)]) * scales.where(refused, 1)[:, None]
        # Learning a large shift bends the rest at first, which is no reason for doubt.
        gains = z_scores(falls)
        helps[((gains > EVIDENCE) | ("credit" in idle)) & (helps.mean(1) < 0)] = 0
        ledger, can_tell = Ledger.read(state, context.clients, len(judge)), test.can_tell()
        ledger = ledger.after(refused, helps.nan_to_num(0), can_tell)
        ledger.write(state, context.clients)
        accepted = ~(refused | ledger.flagged)
        seats = shares_of_copies(copies, accepted, lowers_loss=gains > 0)
        factors = {"accepted": accepted.double(), "credit": ledger.trust, "seats": seats}
        return Assessment(
            screening,
            changes,
            scales,
            credit=torch.stack([factors[name] for name in factors if name not in idle]).prod(0),
            best_trust=1 if "credit" in idle else float((accepted * ledger.trust).max()),
            reasons=ledger.reasons | reasons,
            scores={"harm": harm, "help": z_scores(ledger.helps), "trust": ledger.trust}
            | screening.scores,
            standings=ledger.standings(can_tell),
        )

    def _mean(
        self, counts: Tensor, found: Assessment, judge: Judge, server: Server
    ) -> tuple[Tensor, Tensor, float]:
        """The clients' part of the step, each one's share in that, and the server's share."""
        state, idle = server.state, self._idle_parts(server.reference)
        absent = min(self.momentum, 1 - len(counts) / clients_seen(state))
        # Momentum brings the examples of several rounds' clients into one step.
        examples = found.credit * server.credited(counts) / (1 - absent)
        theirs = 1 - server.share_beside(float(examples.sum()))
        settings = ServerSettings(optimizer="momentum", momentum=theirs * absent)
        momentum = partial(optimizers.momentum, settings)

        sizes = 1 if "size" in idle else size_weights(counts, server.reference.settings)
        weights = found.credit * sizes
        # A mean of doubted clients is no surer than the best of them, whatever sizes they claim.
        shares = theirs * normalize(weights, p=1, dim=0) * found.best_trust
        if "brake" not in idle:
            start = torch.zeros_like(judge.outputs)
            if settings.momentum:
                drift, _ = momentum(torch.zeros_like(server.reference.weights.vector), state)
                start = judge.change(drift)
            kept = kept_by_brake(shares, found.changes, start, found.scores["help"], judge)
            shares, examples = kept * shares, kept * examples

        servers = server.share_after(float(examples.sum()))
        update, _ = momentum(found.screening.mix(shares * found.scales), state)
        # Clients who have seldom counted do not get a whole step for one round in which they do.
        update = update * (1 - servers) / max(theirs, 1 - servers, 1e-12)
        state["velocity"] = update
        return update, normalize(shares, p=1, dim=0), servers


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
