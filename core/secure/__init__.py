"""Secure aggregation with two servers. docs/secure.md has the protocol."""
