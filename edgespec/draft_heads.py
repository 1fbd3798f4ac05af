"""Finds trained draft heads: one that the user names, or one that comes with the model."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from edgespec.bundle.kinds import Name, gguf_path, hub_id, kind_of
from edgespec.errors import EdgespecError
from edgespec.gguf.header import read_header
from edgespec.gguf.heads import is_head, read_gguf_head
from edgespec.sources import DraftHead, MtpHead, Source

_log = logging.getLogger("edgespec")


def is_draft_head(name: Name) -> bool:
    if path := gguf_path(name):
        return is_head(read_header(path))
    from edgespec.export.hf.heads import head_settings

    return kind_of(name) == "checkpoint" and head_settings(name) is not None


def read_draft_head(name: Name, target: Source) -> DraftHead:
    if path := gguf_path(name):
        return read_gguf_head(read_header(path), target)
    from edgespec.export.hf.heads import read_checkpoint_head

    return read_checkpoint_head(name, target)


def own_head(name: Name, target: Source) -> DraftHead | None:
    """`name` is what the target was loaded from. A head that does not fit it is passed over."""
    assert target.tensors
    if (architecture := target.tensors.description.architecture).mtp:
        return MtpHead.within(target.tensors, target.location, target)
    for beside in _places(name) if architecture.has_published_head else ():
        with contextlib.suppress(ImportError):
            try:
                if is_draft_head(beside):
                    return read_draft_head(beside, target)
            except EdgespecError as error:
                _log.info("%s does not draft for this model: %s", beside, error)
    return None


def _places(name: Name) -> Iterator[Name]:
    """As llama.cpp's converter names such a file, and as Google names such a checkpoint."""
    if path := gguf_path(name):
        yield from sorted(path.parent.glob("mtp-*.gguf"))
    elif repository := hub_id(name):
        yield f"{repository.partition('@')[0]}-assistant"
    else:
        folder = Path(name).expanduser().resolve()
        yield from filter(os.path.isdir, (folder / "assistant", Path(f"{folder}-assistant")))
