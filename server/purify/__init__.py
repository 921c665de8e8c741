"""Distilling a finished model into a fresh one, which leaves its backdoors behind."""
