"""What the server would have learnt alone, kept until some client has shown that it helps.

A model that is slow to start has no margin to undo, so no single update shows its harm.
"""

from torch import Tensor, tensor

from fedthorn.core.log import log
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, z_scores
from fedthorn.strategies.rules.thorn.server import Server

HELPED, ALONE = "helped", "alone"
SHADOWS = ("shadow_of_half", "shadow")


def note_help(server: Server, scores: Tensor) -> None:
    if (scores > EVIDENCE).any():
        server.state[HELPED] = tensor(True)
        for key in (ALONE, *SHADOWS):
            server.state.pop(key, None)


def floored(update: Tensor, server: Server) -> Tensor:
    """The update, or the way to the server's own model if that evidently knows more.

    One shadow trains on half of the examples, so that the others can judge it. The second trains
    on all, as `server-only` does, and is the one that is taken.
    """
    reference, state = server.reference, server.state
    if HELPED in state or ALONE in state:
        return update
    current, ways = reference.weights.vector, []
    for key, first in zip(SHADOWS, (server.held_out, 0), strict=True):
        way = state.get(key, current).to(current) - current
        shadow = reference.after(way) if key in state else reference
        ways.append(way + shadow.part(slice(first, None)).step())
        state[key] = current + ways[-1]
    judge = Judge(reference.after(update), server.held_out)
    if z_scores(judge.margins(judge.change(ways[0] - update))) <= EVIDENCE:
        return update
    log.warning("No client has helped so far, so the server goes on alone until one does")
    state[ALONE] = tensor(True)
    server.forget_clients()
    return ways[1]
