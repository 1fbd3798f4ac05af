"""Prepares early exit: which sublayers to skip first, their adapters, and what skipping loses."""
