"""Thorn's round: measure, weigh, sum, and the server's step. docs/thorn.md has its equations."""

from dataclasses import replace
from statistics import median
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import Context, LinearRule, Verdict
from fedthorn.strategies.rules.thorn import step
from fedthorn.strategies.rules.thorn.constants import ABLATIONS, EVIDENCE, Constants
from fedthorn.strategies.rules.thorn.groundwork import Groundwork
from fedthorn.strategies.rules.thorn.inquiry import Inquiry
from fedthorn.strategies.rules.thorn.judge import Judge, z_scores
from fedthorn.strategies.rules.thorn.ledger import FULL_DOUBT
from fedthorn.strategies.rules.thorn.lesson import has_lessons
from fedthorn.strategies.rules.thorn.measure import Probes
from fedthorn.strategies.rules.thorn.memory import Memory
from fedthorn.strategies.rules.thorn.triggers import CUT_LENGTH, disarmed
from fedthorn.strategies.rules.thorn.weigh import Sizes, weigh

FEWEST_MEASUREMENTS = 20


class ClientsPart(NamedTuple):
    step: Tensor
    verdict: Verdict
    examples: float = 0
    """Of theirs, that count in the step."""
    share: float = 0
    any_helps: bool = False

    def left_out(self) -> "ClientsPart":
        nothing, weights = torch.zeros_like(self.step), torch.zeros(len(self.verdict.standings))
        return ClientsPart(nothing, replace(self.verdict, weights=weights, mean=nothing))


class Thorn(LinearRule):
    """The plain mean until the reference set gives evidence of harm. Needs no honest majority."""

    needs_reference = True
    remembers_clients = True

    measurements: Annotated[int, Field(ge=FEWEST_MEASUREMENTS, le=320)] = 160
    """How many numbers are taken of each update: a fifth by the reference set, and a sketch."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The most momentum. It is the share of the clients that a round leaves out, up to this."""
    trigger_size: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share of an image's pixels that the search for a backdoor's trigger may change."""
    without: Literal["nothing", "triggers", "trials", *ABLATIONS] = "nothing"  # type: ignore[valid-type]
    """One part of Thorn to leave out, for an ablation."""

    @property
    def fewest_updates(self) -> int:
        return 0

    @property
    def numbers(self) -> int:
        return self.measurements + 3  # for the flipped update, its shift, and a known backdoor

    def within(self, numbers: int) -> Self:
        fitting = min(self.measurements, max(FEWEST_MEASUREMENTS, numbers - 3))
        return self.model_copy(update={"measurements": fitting})

    def prepare(self, context: Context) -> None:
        ground, _ = self._begun(context)
        _ = ground.probes, ground.shadow

    def judge(self, updates: Aggregator, context: Context) -> Verdict:
        ground, memory = self._begun(context)
        nothing = torch.zeros_like(ground.reference.weights.vector)
        theirs = ClientsPart(nothing, Verdict(None, mean=nothing))
        is_tried = context.round and self.without != "trials" and has_lessons(ground.judge)
        number = context.round if is_tried else 0
        inquiry = Inquiry(memory.case, ground.judge, memory.sketch, number)
        if len(updates):
            theirs, memory = self._clients_part(updates, context, ground.probes, memory, inquiry)
            ledger = inquiry.heard(memory.ledger, memory.server, updates.fewest)
            memory = memory._replace(ledger=ledger)
        if (update := inquiry.way_back) is None:
            update, memory = self._servers_step(theirs, ground, memory)
        else:
            theirs = theirs.left_out()
            memory = memory._replace(server=memory.server._replace(velocity=step.NONE))
        memory._replace(case=inquiry.case).write(context.state)
        return replace(theirs.verdict, update=update, trial=inquiry.trial, back_to=inquiry.back_to)

    @property
    def _constants(self) -> Constants:
        return ABLATIONS.get(self.without, Constants())

    def _begun(self, context: Context) -> tuple[Groundwork, Memory]:
        reference, most = context.reference, self.measurements // 10
        # A block needs two held-out groups, and there must be something to tell apart.
        blocks = max(1, min(most, reference.group_count // 4, reference.varied_examples))
        memory = Memory.read(context.state, blocks, self.measurements - 2 * most, context.seed)
        if "thorn" not in context.prepared:
            present, k = reference.among_present_classes(), self._constants
            context.prepared["thorn"] = Groundwork(present, memory.blocks, memory.server, k)
        return context.prepared["thorn"], memory

    def _clients_part(
        self,
        updates: Aggregator,
        context: Context,
        probes: Probes,
        memory: Memory,
        inquiry: Inquiry,
    ) -> tuple[ClientsPart, Memory]:
        server, k, judge = memory.server, self._constants, probes.judge
        seen, reference = probes.measure(updates, memory.sketch, inquiry.planted()), judge.reference
        length, row = seen.lengths.min(0)
        if not reference.trains_as_clients and z_scores(seen.helps[row]) > EVIDENCE:
            proven = (length / seen.flipped_length).nan_to_num(0, 0)
            server = server._replace(work=server.work.fmax(proven))
        sizes, credited = _sizes(context, judge, server.work, k)
        ledger, rows = memory.ledger.with_clients(context.clients)
        barred = inquiry.barred(seen, ledger.convicted[rows])
        weighing, ledger = weigh(seen, sizes, server.pace, ledger, rows, k, barred)
        if inquiry.gather(updates, weighing.scales * ledger.suspected[rows]):
            unused = ClientsPart(reference.weights.vector, weighing.verdict).left_out()
            return unused, memory._replace(ledger=ledger, server=server)
        weighing = weighing.capped_by(updates)
        total = updates.weighted_sum(weighing.coefficients)

        # Momentum brings the examples of several rounds' clients into one step.
        momentum = min(self.momentum, 1 - len(rows) / len(ledger.ids))
        examples = float(weighing.credit @ credited) / (1 - momentum)
        share = 1 - step.servers_share(examples, reference, k)
        mean, total = total, share * (total + momentum * server.velocity.to(total))
        # A sample of the clients often raises the loss by chance.
        bar = probes.losses + (k.slack + momentum / 2) * probes.losses.abs()
        passed, kept = step.checked(total, judge, bar, probes.confidence)
        if kept < 1:
            uphill = memory.sketch(reference.gradient(total, (judge.inputs, judge.labels))[None])
            cosines = (normalize(seen.sketches) @ normalize(uphill)[0]).nan_to_num(0).relu()
            # Harm that builds up slowly shows in no cosine, so all in a bad step answer for it.
            parts = normalize(weighing.coefficients * seen.lengths, p=torch.inf, dim=0)
            blame = FULL_DOUBT * (1 - kept) * cosines.square() * (weighing.credit > 0)
            blame += max(0, 1 - 2 * kept) * parts.nan_to_num(0)
            ledger = ledger._replace(blame=ledger.blame.index_add(0, rows, blame.float()))
        helps = bool((weighing.verdict.scores["help"][weighing.credit > 0] > EVIDENCE).any())
        verdict = replace(weighing.verdict, mean=kept * mean)
        # The clients count for the part of their step that was taken.
        examples *= kept * float((passed.norm() / total.norm()).nan_to_num(1).clamp(max=1)) ** 2
        theirs = ClientsPart(kept * passed, verdict, examples, share, helps)
        return theirs, memory._replace(ledger=ledger, server=server)

    def _servers_step(
        self, theirs: ClientsPart, ground: Groundwork, memory: Memory
    ) -> tuple[Tensor, Memory]:
        ledger, server, k = memory.ledger, memory.server, self._constants
        reference, held = ground.reference, ground.held
        # All rounds count, so that a model that the clients taught is not overwritten. And clients
        # who have seldom counted do not get a whole step for one round in which they do.
        rounds, examples = server.rounds + 1, server.examples + theirs.examples
        share = step.servers_share(float(examples / rounds), reference, k)
        update = theirs.step * (1 - share) / max(theirs.share, 1 - share, 1e-12)
        server = server._replace(rounds=rounds, examples=examples, velocity=update)

        if self.without != "triggers" and share < 1:
            # Cuts cost a little accuracy, so they are shorter where the clients count for less.
            reach = (1 - share) * CUT_LENGTH * float(reference.flipped_step().norm())
            update = disarmed(update, reference, memory.triggers, self.trigger_size, reach)
        update, server = step.trained_on(update, share, held, server, k)
        if share < 1 and len(ledger.ids):
            server = step.shadowed(*ground.shadow, reference, server)
            # Once nobody is trusted, it is the federation that must prove itself.
            bar = k.floor - 2 * EVIDENCE * (1 - float(ledger.trust.max()))
            update, is_behind = step.against_shadow(update, *ground.shadow, held, bar)
            if is_behind:
                if theirs.any_helps:  # the shadow leaves the held-out half fit to judge
                    update = server.shadow - reference.weights.vector
                    server = server._replace(velocity=step.NONE)
                else:
                    update, server = step.gone_alone(reference, server)
                    ledger = ledger._replace(doubt=torch.full_like(ledger.doubt, k.most_doubt))
        return update, memory._replace(ledger=ledger, server=server)


def _sizes(context: Context, judge: Judge, proven: Tensor, k: Constants) -> tuple[Sizes, Tensor]:
    """Also the examples that each client counts for beside the server's.

    One that gives no count is taken to be like the others, or else like the server.
    """
    reference, claims = judge.reference, context.counts or [None] * len(context.clients)
    own = reference.group_count if reference.private else len(reference.examples)  # as counts are
    usual = median([claim for claim in claims if claim] or [own])
    counts = torch.tensor([usual if one is None else one for one in claims]).double().clamp(min=1)
    credited = counts.clamp(max=k.largest_claim * own)
    # With epochs a larger site takes more steps, and gets about their root further.
    work = (credited / own).sqrt().clamp(1, None if reference.settings.epochs else 1).fmax(proven)
    noise, scarcity = reference.noise_lengths(counts), len(judge.labels) / counts
    by_epochs = reference.settings.epochs or not reference.trains_as_clients
    steps = counts / own if by_epochs else torch.ones_like(counts)
    return Sizes(counts, work, steps, noise, scarcity), credited
