"""Stage 2: from the measurements to a weight for each client. It never sees an update."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.wire.outcomes import DOUBTED, FLAGGED, TRUSTED, UNPROVEN
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import Verdict, refuse
from fedthorn.strategies.rules.thorn.constants import EVIDENCE, Constants
from fedthorn.strategies.rules.thorn.judge import z_scores
from fedthorn.strategies.rules.thorn.ledger import FULL_DOUBT, Ledger
from fedthorn.strategies.rules.thorn.measure import Measured

UNDOES = Reason(
    "undoes-margin",
    "it undoes what the model knows, as false labels would ({z:.1f} standard errors, and a "
    "cosine of {cosine:.2f} with training on flipped labels)",
)
TOO_LONG = Reason("too-long", "it is far longer than training makes an update")
PAST_HARM = Reason("past-harm", "{share:.0%} of its recent uploads did harm")


class Sizes(NamedTuple):
    """What follows from each client's count of examples."""

    counts: Tensor
    work: Tensor
    """How many times further than the server its training can move the model."""
    steps: Tensor
    """How many times as many steps as the server it may take."""
    noise: Tensor
    """How long the noise of private training makes its update."""
    scarcity: Tensor
    """How many examples judge for each of its own. Its own are a sample too, and can mislead."""

    def widening(self, k: Constants) -> Tensor:
        """Of its standard errors."""
        return (1 + k.own_noise * self.scarcity).sqrt()


class Weighing(NamedTuple):
    credit: Tensor
    """How fully each client counts, from 0 to 1, before its size."""
    coefficients: Tensor
    """What each update is multiplied by in the sum."""
    verdict: Verdict
    """All but its update."""
    scales: Tensor

    def capped_by(self, updates: Aggregator) -> "Weighing":
        """What a cap takes goes to all, but gives none more than its credit would give it alone."""
        capped = updates.capped(self.coefficients)
        asked, left = ((one / self.scales).nan_to_num(0) for one in (self.coefficients, capped))
        room = (self.credit.maximum(asked) / left).where(left > 0, torch.inf).min()
        factor = room.minimum(asked.sum() / left.sum()).nan_to_num(1, 1)
        credit = self.credit * (factor * left.sum() / asked.sum()).nan_to_num(1)
        verdict = replace(self.verdict, weights=normalize(left, p=1, dim=0))
        return Weighing(credit, factor * capped, verdict, self.scales)


def weigh(
    seen: Measured,
    sizes: Sizes,
    pace: Tensor,
    ledger: Ledger,
    rows: Tensor,
    k: Constants,
    barred: Mapping[int, Reason] = {},
) -> tuple[Weighing, Ledger]:
    """`rows` are the round's clients in the ledger. `pace` is the norm of the server's update."""
    explained = sizes.work * seen.flipped_length + sizes.noise
    stretches = seen.lengths / explained.where(explained > 0, torch.inf)
    scales = (k.longest / stretches).clamp(max=1).nan_to_num(1)
    harm, reasons = _harm(seen, sizes, k)
    # The noise of privacy has a known length, so it needs far less room than training does.
    absurd = k.absurd * (explained - sizes.noise) + (1 + k.longest) * sizes.noise
    reasons |= refuse((seen.lengths > absurd) & (explained > 0), TOO_LONG) | dict(barred)
    refused = torch.tensor([row in reasons for row in range(len(rows))])

    helps = (seen.helps * scales[:, None]).nan_to_num(0, 0, 0)
    can_tell = z_scores(seen.model_margins) / sizes.widening(k) > EVIDENCE
    own = _after_upload(ledger.part(rows), refused, helps, can_tell, k)
    norms = seen.lengths * scales / (sizes.steps.sqrt() * seen.flipped_length + sizes.noise)
    own = _with_sketches(own, seen.sketches, norms.nan_to_num(0, 0), k)
    trust, by_size = ~own.flagged * own.trust, sizes.counts / (sizes.counts + k.half_weight)
    usual = (pace / seen.flipped_length).where(pace > 0, 1)  # which no majority can move

    # Colluders who keep to one push look alike, and those who hide or change it vary widely.
    histories = normalize(ledger.updated(rows, own).sketches.double())
    crowds = (histories[rows] @ histories.T).clamp(0, 1).pow(k.sharpness).sum(1).clamp(min=1)
    excess = _over_least(crowds, trust > 0, 1).square()
    distinct, floor = (trust > 0) & (excess <= k.waiver), (k.least_noise * usual).square()
    excess = excess.maximum(noisy := _over_least(own.variance / own.uploads, distinct, floor))
    # Either is forgiven in those who help more than the rest do.
    mean = normalize(trust * by_size * _discount(excess, k), p=1, dim=0) @ helps
    own = own._replace(leads=k.memory * own.leads + helps - mean)
    credit = trust * _discount(excess ** (1 - z_scores(own.leads) / (2 * EVIDENCE)).relu(), k)
    # An update that hardly moves would only dilute the others.
    enough = usual.minimum(norms.where(credit > 0, 0).max()) / k.waiver
    effort = (norms / enough).nan_to_num(1).clamp(max=1).where(pace > 0, 1) ** k.effort

    for row in own.flagged.nonzero().ravel().tolist():
        reasons.setdefault(row, PAST_HARM(share=float(own.refusals[row] / own.uploads[row])))
    standings = [
        FLAGGED if flagged else DOUBTED if one < 0.5 else TRUSTED if told else UNPROVEN
        for flagged, told, one in zip(own.flagged, can_tell, trust, strict=True)
    ]
    scores = {"harm": harm, "help": z_scores(own.helps), "trust": trust}
    scores |= {"crowd": crowds, "variance": noisy}
    shares = normalize(credit * effort * by_size, p=1, dim=0)
    verdict = Verdict(None, shares, reasons, scores, standings=standings)
    # A mean of doubted clients is no surer than the best of them.
    sure = trust.max()
    weighing = Weighing(sure * credit, sure * shares * scales, verdict, scales)
    return weighing, ledger.updated(rows, own)


def _harm(seen: Measured, sizes: Sizes, k: Constants) -> tuple[Tensor, dict[int, Reason]]:
    """A site with only some classes undoes margin too, but is unlike training on false labels."""
    margin = seen.model_margins.mean().abs()
    # Where a site's sample shows the signal only faintly, it can lack a good part of it by chance.
    signal = z_scores(seen.model_margins).relu() / sizes.scarcity.sqrt()
    share = (1 / signal).clamp(k.tolerance, 1 / EVIDENCE)
    tolerated = (share * abs(seen.flipped_margin) * sizes.work).fmax(k.tolerance * margin)
    tolerated += (1 - seen.confidence) * margin  # honest sites take back overconfidence
    z = z_scores(-seen.margins - tolerated[:, None]) / sizes.widening(k)
    cosines, alike = seen.like_flipped, seen.like_flipped.relu() / sizes.widening(k)
    # In few dimensions a cosine must be near 1 to mean anything, and in many only beat chance.
    resemblance = (alike / (1 - alike)).maximum(alike / seen.chance - EVIDENCE)
    guilty = (z * resemblance > EVIDENCE).nonzero().ravel().tolist()
    return z, {row: UNDOES(z=float(z[row]), cosine=float(cosines[row])) for row in guilty}


def _after_upload(
    own: Ledger, refused: Tensor, helps: Tensor, can_tell: Tensor, k: Constants
) -> Ledger:
    """Near the optimum even an update that climbs has no slope, so a doubt outlasts its evidence.

    Only evidence of help takes it back quickly.
    """
    helps = k.memory * own.helps + helps
    z = z_scores(helps)
    doubt = (1 - k.pardon) * own.doubt - (z.clamp(min=EVIDENCE).square() - FULL_DOUBT)
    # While others clearly help, a slight harm says more than it does once nobody can. And honest
    # sites point a little uphill once the model overfits, so past help earns some room.
    against = -z * z.abs().maximum(z.where(~refused, 0).max()) - FULL_DOUBT * own.has_helped
    return own._replace(
        refusals=k.memory * own.refusals + refused,
        uploads=k.memory * own.uploads + 1,
        doubt=doubt.maximum(against).clamp(0, k.most_doubt),
        # On a model that knows nothing yet, even a reversed update can seem to help.
        has_helped=own.has_helped.maximum((z > EVIDENCE) & ~refused & can_tell),
        blame=(1 - k.pardon) * own.blame,
        helps=helps,
    )


def _with_sketches(own: Ledger, sketches: Tensor, norms: Tensor, k: Constants) -> Ledger:
    units = normalize(sketches).nan_to_num(0)
    familiar = (units * normalize(own.sketches)).sum(1).relu().square()
    variance = k.memory * own.variance + norms.square() * (1 - familiar)
    return own._replace(sketches=k.memory * own.sketches + units, variance=variance)


def _over_least(values: Tensor, among: Tensor, floor: Tensor | float) -> Tensor:
    least = values.where(among, values.max()).min().fmax(torch.as_tensor(floor))
    return (values / least).nan_to_num(1, 1).clamp(min=1)


def _discount(excess: Tensor, k: Constants) -> Tensor:
    return (k.waiver / excess).clamp(max=1).square()
