"""The errors that a user can cause."""

import sys

# What reading JSON of an unexpected shape may raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class EdgespecError(Exception):
    """Base of every error that a user can cause. The message names the cause."""


class UsageError(EdgespecError):
    """An argument or setting is invalid. Commands exit with status 2."""


def how_to_get(extra: str, module: str) -> str:
    """Nothing can be installed into a frozen program."""
    if getattr(sys, "frozen", False):
        return f"this program was frozen without it, and its author must add `import {module}`"
    return f"in edgespec's checkout, pip install '.[{extra}]'"
