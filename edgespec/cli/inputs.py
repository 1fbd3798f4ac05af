"""Reads the text that a user pipes in, names, or types at a terminal."""

import contextlib
import io
import os
import re
import select
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgespec.cli.terminal import say
from edgespec.errors import UsageError
from edgespec.files import read_text
from edgespec.runtime.settings import Settings
from edgespec.terminal import is_terminal

MAX_BYTES = 16 << 20
_PATIENCE_SECONDS = 2
_WAITING = f"edgespec: waiting for stdin to end; if nothing is coming, add < {os.devnull}"
_PASTE_SECONDS = 0.05  # nobody types a line as soon after another


def read_prompt(argument: str | None) -> str:
    """What is piped in, and then the argument."""
    if sys.stdin is None or sys.stdin.isatty():
        if argument is None:
            raise UsageError("give a prompt as an argument, or on stdin")
        return argument
    notice = threading.Timer(_PATIENCE_SECONDS, say, [_WAITING])
    notice.start()
    try:
        piped = read_text(sys.stdin.buffer, "the prompt", MAX_BYTES).strip("\n")
    finally:
        notice.cancel()
    if piped.strip():
        return f"{piped}\n\n{argument}" if argument else piped
    if argument is None:
        raise UsageError("the prompt is empty")
    return argument


def with_files_read(settings: Settings) -> dict[str, Any]:
    """As keywords. The flags of a schema and a grammar hold the text itself, or its file's name."""
    schema, grammar = settings.json_schema, settings.grammar
    if isinstance(schema, str) and not schema.lstrip().startswith("{"):
        schema = _read_file(schema, "schema")
    if grammar is not None and not re.search(r"::=|\bstart\s*:", grammar):
        grammar = _read_file(grammar, "grammar")
    return vars(settings) | {"json_schema": schema, "grammar": grammar}


def _read_file(name: str, what: str) -> str:
    try:
        with Path(name).open("rb") as file:
            return read_text(file, name, MAX_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {name}: {error.strerror}") from error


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
