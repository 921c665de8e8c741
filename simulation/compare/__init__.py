"""A grid of runs: planning it, running it, and its table."""
