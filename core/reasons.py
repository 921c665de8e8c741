"""Reasons for a missing update, in our words and in the other side's, and clients' standings."""

NO_REPLY = "no reply"
NO_EXAMPLES = "it has no examples"
ABSENT = {NO_REPLY, f"failed: {NO_EXAMPLES}"}
"""These say nothing of a client's honesty."""
FLAGGED, UNPROVEN, TRUSTED = "flagged", "unproven", "trusted"
MAX_LENGTH = 200


def printable(text: str) -> str:
    """A sender's words as one short line, the last, that cannot steer a terminal."""
    last_line = text[-10 * MAX_LENGTH :].strip().rpartition("\n")[2]
    return "".join(c if c.isprintable() else "?" for c in last_line)[:MAX_LENGTH]
