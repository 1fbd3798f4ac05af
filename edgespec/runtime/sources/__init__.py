"""The kinds of stored model that run as they are: bundles, GGUF files and optimum's exports."""
