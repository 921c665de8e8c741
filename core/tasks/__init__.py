"""A task owns all that depends on what is learnt: labels, losses, metrics and margins."""
