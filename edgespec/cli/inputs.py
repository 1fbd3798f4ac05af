"""Reads the text that a user pipes in or names."""

import codecs
import sys
from pathlib import Path
from typing import BinaryIO

from edgespec.errors import UsageError

MAX_BYTES = 16 << 20


def read_piped_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("give a prompt as an argument, or on stdin")
    prompt = _read_text(sys.stdin.buffer, "the prompt").strip("\n")
    if not prompt.strip():
        raise UsageError("the prompt is empty")
    return prompt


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
