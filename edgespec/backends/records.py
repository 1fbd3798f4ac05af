"""What was found out about a model on this device, kept in the cache so that it is done once."""

import contextlib
import json
import platform
from typing import Any

from edgespec.cache import shelf, short_hash
from edgespec.errors import EdgespecError
from edgespec.files import replacing

_VERSION = 2


class Record:
    """Where the cache cannot be used, nothing is kept, and the work is only done again."""

    def __init__(self, *identity: object) -> None:
        self._name = f"{short_hash(*identity, platform.node(), platform.release())}.v{_VERSION}"

    def read(self) -> Any:
        with contextlib.suppress(EdgespecError, OSError, ValueError):
            return json.loads((shelf("providers") / self._name).read_bytes())

    def write(self, found: object) -> None:
        with (
            contextlib.suppress(EdgespecError, OSError),
            replacing(shelf("providers") / self._name) as partial,
        ):
            partial.write_text(json.dumps(found), "utf-8")
