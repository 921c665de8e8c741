"""A task owns all that depends on what is learnt: labels, losses and metrics."""
