"""The client side of a deployed federation."""
