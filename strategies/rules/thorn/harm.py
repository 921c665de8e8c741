"""The test that refuses an update: whether it does harm beyond sampling error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.reference import FEW
from fedthorn.strategies.rules.base import refuse
from fedthorn.strategies.rules.geometry import cosines, norms
from fedthorn.strategies.rules.thorn.judge import Judge, z_scores
from fedthorn.strategies.rules.thorn.lengths import noise_lengths

PROOF = 2.5
"""The standard errors that a refusal needs."""
TOLERANCE = 0.1
"""An update may undo this share of the model's margin, or of what flipped labels undo."""
LEAST_LEFT = 0.02
"""The share of the margin that flipped labels are taken to leave at least."""
OWN_NOISE = 0.25
"""The share of its own examples' sampling variance that a client learns in one round."""
ABSURD_LENGTH, ABSURD_NOISE = 20, 3
"""As multiples of the length that training explains, and that the noise of privacy does."""
ALIKE = 0.85
"""The cosine from which an update resembles training on flipped labels."""

_SURE = " ({evidence:.1f} standard errors)"
UNDOES = Reason("undoes", "it undoes what the model knows, as false labels would" + _SURE)
TOO_LONG = Reason(
    "too-long", "it doubles the loss, and is far longer than training makes an update" + _SURE
)
LIKE_FLIPPED = Reason(
    "like-flipped", "it doubles the loss, and resembles training on flipped labels" + _SURE
)
NOISE = Reason(
    "noise",
    "it raises the loss, and moves most weights as noise would "
    "({times:.3g} times as far as training moves them)",
)
NOT_FINITE = Reason("outputs-overflow", "it makes the model's outputs overflow")


@dataclass(frozen=True)
class HarmTest:
    judge: Judge
    flipped: Tensor
    """The server's update from flipped labels. It shows what lying looks like in this round."""
    counts: Tensor
    """The examples that each client claims."""
    work: Tensor
    """How many times further than the server each client's training can move the model."""

    def __call__(
        self, updates: Tensor, lengths: Tensor, changes: list[Tensor], gains: Tensor
    ) -> tuple[dict[int, Reason], Tensor]:
        """Why rows are refused, and each row's evidence of harm in standard errors."""
        judge = self.judge
        margins = torch.stack([judge.margins(change) for change in changes])
        rises = -gains

        # An update that takes back overconfidence undoes margin too, but lowers the loss.
        undoing = z_scores(-margins - self._tolerated()[:, None]).where(rises.mean(1) > 0, 0)
        # Honest sites with one class double the loss as well, so that needs a second sign.
        doubling = z_scores(rises - judge.loss()) / self._widening
        noise = noise_lengths(self.counts, judge.reference) * ABSURD_NOISE / ABSURD_LENGTH
        stretches = lengths / (self.work * float(self.flipped.norm()) + noise)
        too_long = stretches > ABSURD_LENGTH
        # With a rare class, flipped labels mostly shift the outputs, which the margin ignores.
        like_flipped = (cosines(updates, self.flipped, lengths) > ALIKE) & (margins.mean(1) < 0)
        tests = {
            UNDOES: undoing / self._widening,
            LIKE_FLIPPED: doubling.where(like_flipped, 0),
            TOO_LONG: doubling.where(too_long, 0),
        }
        evidence, strongest = torch.stack([*tests.values()]).max(0)
        reasons = {
            row: [*tests][strongest[row]](evidence=float(evidence[row]))
            for row in (evidence > PROOF).nonzero().ravel().tolist()
        }
        # One odd value in a site's data can blow up a few weights, but not most of them.
        for row in (too_long & (rises.mean(1) > 0)).nonzero().ravel().tolist():
            if (times := stretches[row] * _evenness(updates[row])) > ABSURD_LENGTH:
                reasons[row] = NOISE(times=float(times))
        return reasons | refuse(~(margins + rises).isfinite().all(1), NOT_FINITE), evidence

    def can_tell(self) -> Tensor:
        """For each client, whether undoing all that the model knows would be proof."""
        clear = z_scores(self.judge.margins(self.judge.outputs)) / self._widening > PROOF
        return clear & (len(self.judge) >= FEW)  # fewer have no spread to go by

    def _tolerated(self) -> Tensor:
        """The margin that each client may undo.

        Where one round of lies leaves almost none, it decays so fast that honest sites with few
        of the classes undo much as well. They may do so at a share of that rate.
        """
        judge = self.judge
        margin = judge.margins(judge.outputs).mean().abs()
        undone_by_lies = judge.margins(judge.change(self.flipped)).mean().abs()
        left = (1 - undone_by_lies / margin).clamp(min=LEAST_LEFT)
        by_share = TOLERANCE * (undone_by_lies * self.work).fmax(margin)
        return by_share.fmax((1 - left**TOLERANCE) * margin)

    @property
    def _widening(self) -> Tensor:
        """A client's own examples are a sample too, and a few honest ones can do harm by chance."""
        return (1 + OWN_NOISE * len(self.judge) / self.counts).sqrt()


def _evenness(update: Tensor) -> float:
    """The median size of its values over their root mean square: 0.67 for normal noise."""
    return float(update.abs().median().cpu() * len(update) ** 0.5 / norms(update[None]))
