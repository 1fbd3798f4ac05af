"""Keeps a model's or a file's text from driving the user's terminal."""

import contextlib
import sys
from typing import TextIO

from edgespec import windows

# Control characters become their pictures, such as ␛. A carriage return could hide earlier text.
_HARMLESS: dict[int, int | None] = {
    code: 0x2400 + code for code in range(32) if code not in b"\t\n"
}
_HARMLESS |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD) | {ord("\r"): None}


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def is_terminal(stream: TextIO | None) -> bool:
    if stream is None or stream.closed or not stream.isatty():
        return False
    if sys.platform == "win32":  # where NUL claims to be one too
        with contextlib.suppress(OSError):  # an editor's stream has no descriptor
            return windows.is_console(stream.fileno())
    return True


def obeys_escapes(stream: TextIO | None) -> bool:
    if sys.platform == "win32" and stream is not None and is_terminal(stream):
        with contextlib.suppress(OSError):
            return windows.enable_escapes(stream.fileno())
    return is_terminal(stream)


def fit_for(stream: TextIO | None, text: str) -> str:
    """A pipe gets the exact text."""
    return harmless(text) if is_terminal(stream) else text
