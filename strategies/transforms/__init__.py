"""Transforms change the updates before a rule sees them, as in `nnm+median`."""
