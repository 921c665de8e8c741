"""The reasons for a missing update that say nothing of a client's honesty."""

NO_REPLY = "no reply"
NO_EXAMPLES = "it has no examples"
ABSENT = {NO_REPLY, f"failed: {NO_EXAMPLES}"}
