"""Pretrained models by name. Each hub is one file, and one line in the catalog's `HUBS`."""
