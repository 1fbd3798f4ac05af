"""Searches a model for layers to skip when that is first asked for, and caches the result."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Sequence

from edgespec.backends.contract import Backend
from edgespec.bundle.kinds import Name
from edgespec.bundle.manifest import EarlyExit, Loss
from edgespec.cache import entry_name, shelf, short_hash
from edgespec.errors import EdgespecError
from edgespec.export.early_exit.preparation import search_loaded_model
from edgespec.files import write_whole
from edgespec.gguf.header import states_of_parts
from edgespec.names.origins import record_origin
from edgespec.progress import on_terminal
from edgespec.sources import Source

_VERSION = 1
_LONGEST_TEXT = 1024  # a longer context changes nothing in the search

_log = logging.getLogger("edgespec")


def found_early_exit(
    names: Sequence[Name], source: Source, settings: object, backend: Backend
) -> EarlyExit:
    """`names` are what the user called the source, and `settings` all else that changes it."""
    assert source.tensors
    path = None
    with contextlib.suppress(EdgespecError, OSError, ValueError, TypeError, KeyError):
        place, settings = source.location.resolve(), (settings, min(backend.context, _LONGEST_TEXT))
        files = states_of_parts(source.location)
        folder = shelf("skipping") / entry_name(str(place), files, settings)
        path = folder / f"early-exit.v{_VERSION}.json"
        saved = json.loads(path.read_bytes())
        if saved.pop("hash") == short_hash(json.dumps(saved)):
            return EarlyExit(tuple(saved["order"]), tuple(Loss(**each) for each in saved["losses"]))
    _log.warning("searching %s for layers to skip, which is done once", source.facts.source)
    with on_terminal() as progress:
        found = search_loaded_model(backend, source.tensors.description, source.codec, progress)
    with contextlib.suppress(EdgespecError, OSError):  # it will only be searched again
        if path:
            path.parent.mkdir(exist_ok=True)
            record_origin(path.parent, names)
            saved = dataclasses.asdict(found)
            write_whole(path, json.dumps(saved | {"hash": short_hash(json.dumps(saved))}).encode())
    return found
