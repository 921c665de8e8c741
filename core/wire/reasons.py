"""Reasons for an unused update, in our words and in the other side's, and clients' standings."""

import re

NO_REPLY = "no reply"
NO_EXAMPLES = "it has no examples"
NO_BUDGET = "its privacy budget is spent"
DONE = {f"failed: {NO_EXAMPLES}", NO_BUDGET}
"""A client with one of these will send no more."""
ABSENT = {NO_REPLY, *DONE}
"""These say nothing of a client's honesty."""
NOT_PICKED = "it was not picked, by a rule that keeps only a few updates"
NOT_CLOSEST = "another update is closer to its neighbours"
PASSED_OVER = {NOT_PICKED, NOT_CLOSEST}
"""Nor do these: most updates get one, however good they are."""
FLAGGED, DOUBTED, UNPROVEN, TRUSTED = "flagged", "doubted", "unproven", "trusted"


def is_refusal(reason: str | None) -> bool:
    """Whether the reason speaks against the update."""
    return reason is not None and reason not in ABSENT and reason not in PASSED_OVER


def gist(reason: str) -> str:
    """The same for reasons that differ only in their figures."""
    return re.sub(r"-?[\d.,]+(e[+-]\d+)?", "", reason)
