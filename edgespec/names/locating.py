"""Any name that a user may give, to something that loading and export can open."""

import os

from edgespec.bundle.hub_names import hub_name
from edgespec.bundle.kinds import Name
from edgespec.errors import EdgespecError
from edgespec.names import ollama
from edgespec.names.hub import Listed
from edgespec.names.repositories import locate_on_hub
from edgespec.progress import Progress, silent


def locate(name: Name, progress: Progress = silent) -> Name:
    """A local path, downloaded if need be, or the hub name of a checkpoint.

    A checkpoint's weights are left to export, which may not need them. Pass the result on as it
    is: it carries the hub's answer, so that nothing asks again.
    """
    if not isinstance(name, str) or isinstance(name, Listed) or os.path.lexists(name):
        return name
    if name.startswith(ollama.PREFIX):
        return ollama.find(name).weights()
    if not (on_hub := hub_name(name)):
        return name
    try:
        return locate_on_hub(on_hub, progress)
    except ImportError as error:
        raise EdgespecError(
            f"{name} is not a folder, and a Hugging Face id needs the package {error.name}"
        ) from error
