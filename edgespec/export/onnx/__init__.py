"""Writes ONNX graphs."""
