"""Taking out of the model what it has learnt of the triggers that clients were seen to share.

Refusals come too late for the first rounds' uploads. And once a trigger is learnt, teaching it
leaves no imprint, so the attackers would be let back in.
"""

from torch import Tensor

from fedthorn.strategies.rules.thorn.imprints import input_layer
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, z_scores
from fedthorn.strategies.rules.thorn.patterns import Patterns
from fedthorn.strategies.rules.thorn.server import Server


def erased(update: Tensor, server: Server) -> Tensor:
    """The update, changed so that the model ignores each trigger, unless that evidently harms.

    Attackers choose the trigger, and could otherwise blind the model to an input that it needs.
    """
    if (layer := input_layer(server.reference)) is None:
        return update
    for trigger in Patterns.read(server.state, len(layer.whitening.matrix)).triggers:
        reference = server.reference.after(update)
        erasure = layer.erasure(reference.weights.vector, trigger)
        judge = Judge(reference, server.held_out)
        if z_scores(judge.gains(judge.change(erasure))) > -EVIDENCE:
            update = update + erasure
    return update
