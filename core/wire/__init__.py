"""Weights and orders as Flower messages, whatever carries them."""
