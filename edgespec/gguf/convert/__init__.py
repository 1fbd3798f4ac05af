"""A GGUF file read as a checkpoint, and a bundle written as GGUF files."""
