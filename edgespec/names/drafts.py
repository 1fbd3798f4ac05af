"""`--draft auto`: the draft that is known to suit a target."""

import logging
import os

from edgespec.bundle.kinds import Name

# It drafts in its own tokens for any target, and has been measured with two families.
_SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALLEST_MEGABYTES = 270
_LEAST_WEIGHTS = 900e6  # of the target's layers. Below this, a draft's passes cost what they gain

_log = logging.getLogger("edgespec")


def is_auto(draft: Name | None) -> bool:
    return draft == "auto" and not os.path.lexists("auto")


def known_draft(target: str, body_weights: int) -> str | None:
    """Says what it has chosen, before anything is downloaded."""
    if body_weights < _LEAST_WEIGHTS:
        _log.warning("%s is too small to gain from a draft model, so it gets none", target)
        return None
    _log.warning(
        "the draft for %s is %s, a download of %d MB unless it is cached",
        *(target, _SMALLEST, _SMALLEST_MEGABYTES),
    )
    return _SMALLEST
