"""The `gguf` backend, which runs a GGUF file through llama.cpp."""
