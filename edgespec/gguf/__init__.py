"""All that knows GGUF: its header, our keys in it, running a file, and converting to and from."""
