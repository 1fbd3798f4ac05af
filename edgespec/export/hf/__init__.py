"""Reads Hugging Face checkpoints, from a folder or from the hub."""
