"""Opens whatever an export can start from."""

from edgespec.bundle.kinds import Name, gguf_path
from edgespec.export.checkpoint import Checkpoint, open_checkpoint


def open_source(source: Name) -> Checkpoint:
    """A GGUF file, a checkpoint folder or a Hugging Face id."""
    if path := gguf_path(source):
        from edgespec.export.gguf_checkpoint import open_gguf_checkpoint

        return open_gguf_checkpoint(path)
    return open_checkpoint(source)
