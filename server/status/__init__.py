"""The status of a run: kept as it goes, read from its folder, and served to Prometheus."""
