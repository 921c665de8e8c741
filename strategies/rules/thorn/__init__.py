"""Thorn, our own defence. `rule.py` puts its steps together."""
