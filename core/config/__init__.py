"""Scenarios: their keys, their files, their limits, and the names that they can use."""
