"""Reads the text that a user pipes in or names."""

import codecs
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from edgespec.cli.terminal import say
from edgespec.errors import UsageError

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
        piped = _read_text(sys.stdin.buffer, "the prompt").strip("\n")
    finally:
        notice.cancel()
    if piped.strip():
        return f"{piped}\n\n{argument}" if argument else piped
    if argument is None:
        raise UsageError("the prompt is empty")
    return argument


def read_schema(schema: str | None) -> str | None:
    """The flag holds the schema itself, or its file's name."""
    if schema is None or schema.lstrip().startswith("{"):
        return schema
    try:
        with Path(schema).open("rb") as file:
            return _read_text(file, schema)
    except OSError as error:
        raise UsageError(f"cannot read the schema {schema}: {error.strerror}") from error


def _read_text(file: BinaryIO, name: str) -> str:
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{name} is larger than {MAX_BYTES >> 20} MB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text (byte {error.start})") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
