"""Speculative decoding: drafters propose tokens, and the planner picks those worth checking."""
