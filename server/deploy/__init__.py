"""Provisioning, and the server side of a deployed federation."""
