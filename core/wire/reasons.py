"""Reasons for a missing update, in our words and in the other side's, and clients' standings."""

NO_REPLY = "no reply"
NO_EXAMPLES = "it has no examples"
ABSENT = {NO_REPLY, f"failed: {NO_EXAMPLES}"}
"""These say nothing of a client's honesty."""
FLAGGED, UNPROVEN, TRUSTED = "flagged", "unproven", "trusted"
