"""Reads the text that a user pipes in or names."""

import sys
import threading
from pathlib import Path
from typing import Any

from edgespec.cli.terminal import say
from edgespec.errors import UsageError
from edgespec.files import read_text

MAX_BYTES = 16 << 20
_PATIENCE_SECONDS = 2
_WAITING = "edgespec: waiting for stdin to end; if nothing is coming, add < /dev/null"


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


def read_schema(schema: Any) -> Any:
    """The flag holds the schema itself, or its file's name."""
    if not isinstance(schema, str) or schema.lstrip().startswith("{"):
        return schema
    try:
        with Path(schema).open("rb") as file:
            return read_text(file, schema, MAX_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the schema {schema}: {error.strerror}") from error
