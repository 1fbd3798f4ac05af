"""Engines that run a model over a tree of tokens."""
