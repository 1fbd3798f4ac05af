"""edgespec pull"""

from typing import Annotated

from edgespec.cli.terminal import open_model, say
from edgespec.loading import REMEMBERING, Loading


def pull(
    loading: Annotated[Loading, "threads", "context", "kv", "max_memory", *REMEMBERING],
) -> None:
    """Download a model, and prepare all that its first run would."""
    with open_model(loading) as model:
        say(f"{model.name} is ready to run, on the {model.backend} backend")
