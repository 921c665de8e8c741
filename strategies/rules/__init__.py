"""Aggregation rules: tensor code that knows nothing of Flower, one rule to a file."""
