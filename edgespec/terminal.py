"""Keeps a model's or a file's text from driving the user's terminal."""

from typing import TextIO

# Control characters become their pictures, such as ␛. A carriage return could hide earlier text.
_HARMLESS: dict[int, int | None] = {
    code: 0x2400 + code for code in range(32) if code not in b"\t\n"
}
_HARMLESS |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD) | {ord("\r"): None}


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def fit_for(stream: TextIO | None, text: str) -> str:
    """A pipe gets the exact text."""
    return harmless(text) if is_terminal(stream) else text
