"""Reads a conversation's messages: lines of a pipe, or what is typed and pasted at a terminal."""

import contextlib
import io
import re
import select
import sys
from collections.abc import Iterator

from edgespec.cli.inputs import MAX_BYTES
from edgespec.errors import UsageError
from edgespec.terminal import is_terminal

_PASTE_SECONDS = 0.05  # nobody types a line as soon after another


def at_terminal() -> bool:
    return is_terminal(sys.stdin) and is_terminal(sys.stdout)


def is_command(message: str) -> bool:
    return re.fullmatch(r"/[\w?]+", message) is not None


def user_messages() -> Iterator[str]:
    try:
        for message in _typed() if at_terminal() else _piped():
            if message := message.removeprefix("\ufeff").strip():
                yield message
    except UnicodeDecodeError as error:
        raise UsageError(f"the input is not {error.encoding} text") from error


def _piped() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="strict", newline=None)
    while sys.stdin and (line := sys.stdin.readline(MAX_BYTES + 1)):
        if len(line) > MAX_BYTES:
            raise UsageError(f"a line is larger than {MAX_BYTES >> 20} MB")
        yield line


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # gives input() line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            line = input("" if lines else "\n> ")
            command = is_command(line.strip())
            if not command:
                lines.append(line)
            if command or not _more_is_waiting():
                yield "\n".join(lines)
                lines = []
            if command:
                yield line
    yield "\n".join(lines)


def _more_is_waiting() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])
