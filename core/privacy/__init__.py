"""Differential privacy for each example: DP-SGD through Opacus, and the count of what it spends."""
