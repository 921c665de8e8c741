"""Differential privacy for each example or group: DP-SGD, and the count of what it spends."""
