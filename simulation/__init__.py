"""A whole federation on one machine or one Ray cluster."""
