"""edgespec list"""

import dataclasses
import json

from edgespec.cli.flags import AsJson
from edgespec.cli.terminal import say
from edgespec.report.render.wording import printable, size


def list_models(as_json: AsJson = False) -> None:
    """Show the cached models and Ollama's, with their sizes."""
    from edgespec.names.inventory import cached_models

    models = cached_models()
    if as_json:
        print(json.dumps([dataclasses.asdict(model) for model in models], indent=2))
        return
    if not models:
        say("No model is cached.")
    width = max((len(printable(model.name)) for model in models), default=0)
    for model in models:  # a line each, never wrapped, so that a name can be copied
        parts = dict.fromkeys(
            part.kind
            + f" with draft {part.draft}" * bool(part.draft)
            + " (read only)" * part.read_only
            for part in model.parts
        )
        name, kinds = printable(model.name), printable(", ".join(parts))
        print(f"{name:{width}}  {size(model.bytes):>8}  {kinds}")
