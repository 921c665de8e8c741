"""Taking the power of the model's most suspect triggers away.

A backdoor can ride on an update that is as good as any on clean examples, so no test of updates
finds it. But whatever the attackers chose, the model that they leave behind shows it.
"""

import math

import torch

from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.trigger_search import Trigger, strongest
from fedthorn.strategies.rules.thorn.watchlist import Watchlist

SEARCH_BATCH, CUT_BATCH = 32, 64
CUT_LENGTH = 0.4
"""The longest cut, as a share of the update from flipped labels."""
CUTS = 4
"""The most for one trigger in a round."""
HARMLESS = 0.08
"""A trigger that turns a smaller share of the predictions is left alone."""
MOST_CAUTION = 2.5
"""A trigger is judged at up to this many times its effect: the model is surer of the reference
images, which it has trained on, than of any others. Cuts cost accuracy, so it takes suspicion."""
OVERSHOOT = 1.25
"""A cut that only just turned the images back would be undone in the next round."""


def disarmed(
    update: torch.Tensor,
    reference: Reference,
    state: dict[str, torch.Tensor],
    size: float,
    reach: float,
) -> torch.Tensor:
    """The update, changed by cuts no longer than `reach` until the watched triggers fail.

    `size` is a trigger's share of the pixels. Only classifiers of images are searched, and each
    search goes on from what the last one found.
    """
    images, labels = reference.sample(SEARCH_BATCH, "search")
    pictures = isinstance(images, torch.Tensor) and images.ndim == 4 and labels.ndim == 1
    if not (0 < reach < math.inf and pictures and reference.has_slopes):
        return update
    watched = Watchlist.read(state, images.device)
    if not (
        found := strongest(reference.model(update), images, size, reference.seed, watched.triggers)
    ):
        return update
    watched = watched.after(found)
    cautions = [1 + (MOST_CAUTION - 1) * watched.suspicion(one) for one in watched.triggers]
    for trigger, caution in zip(watched.triggers, cautions, strict=True):
        for number in range(CUTS):
            images, _ = reference.sample(CUT_BATCH, "cut", trigger.target, number)
            if (cut := _cut(trigger, caution, images, update, reference)) is None:
                break
            length = float(cut.norm())
            update = update - cut * min(1.0, reach / length)
            watched.cut[trigger.target] += min(reach, length)
    watched.write(state)
    return update


def _cut(
    trigger: Trigger,
    caution: float,
    images: torch.Tensor,
    update: torch.Tensor,
    reference: Reference,
) -> torch.Tensor | None:
    """The shortest change that would turn the stamped images back, if enough are turned."""
    both = torch.cat([images, trigger.stamped(images)])
    with torch.enable_grad():
        clean, stamped = reference.model(update)(both).chunk(2)
        effects = caution * trigger.effects(clean, stamped)
        lead = trigger.lead(clean, clean.argmax(1)) + effects
        if (turned := lead > 0).float().mean() < HARMLESS:
            return None
        # Only the stamp's effect is cut, so what the model does with clean images stays.
        slope = reference.gradient_of(effect := effects[turned].mean())
    # More than its whole effect would plant the opposite trigger.
    amount = torch.minimum(OVERSHOOT * lead[turned].mean(), effect).item()
    cut = amount * slope / slope.square().sum()
    return cut if 0 < cut.norm() < math.inf else None
