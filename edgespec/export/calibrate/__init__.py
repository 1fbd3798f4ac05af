"""Fits the rounding of weights and cache to the target's own answers."""
