"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from edgespec.errors import EdgespecError, UsageError
from edgespec.text.sandbox import BoundedEnvironment, metered

_MAX_SOURCE = 200_000  # characters; the longest published templates have about 20,000


class ChatTemplate:
    """Compiled on first use, so that a model with a broken template still takes raw prompts."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], now: datetime | None = None
    ) -> None:
        """`now` is the time that the template is told, in place of the clock's."""
        self.source, self._now = source, now
        self.special_tokens = dict(special_tokens)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        asking: bool = True,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The turns, and with `asking` the opening of the assistant's next one."""
        template = self._compiled
        try:
            variables = {"documents": None, **self.special_tokens, **(arguments or {})} | {
                "messages": messages,
                "tools": tools,
                "add_generation_prompt": asking,
            }
            with metered(variables, len(messages)) as meter:
                parts, length = [], 0
                for part in template.generate(variables):
                    parts.append(part)
                    length += len(part)
                    meter.expect(length)
            return "".join(parts)
        except UsageError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise EdgespecError(f"the chat template failed: {_brief(error)}") from error

    @cached_property
    def _compiled(self) -> Template:
        if len(self.source) > _MAX_SOURCE:
            raise EdgespecError(f"the chat template is longer than {_MAX_SOURCE:,} characters")
        try:
            with metered(None):
                return _environment(self._now).compile_bounded(self.source)
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise EdgespecError(f"the chat template is invalid{line}: {_brief(error)}") from error


def with_tool_template(default: str | None, tool_use: str | None) -> str | None:
    """One source for a model that has a template of its own for requests with tools."""
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops a source's last line end, the first after a tag, and any indent before a tag.
    one, other = (source.removesuffix("\n") + '{{ "" }}' for source in (tool_use, default))
    return "{% if tools %}\n" + one + "{% else %}\n" + other + "{% endif %}"


def _environment(now: datetime | None) -> BoundedEnvironment:
    environment = BoundedEnvironment(
        filters={"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlock, loopcontrols],
    )
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda pattern: _format_time(now, pattern)
    )
    return environment


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training; here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keeps key order and does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise UsageError(f"the chat template refuses these messages: {str(message)[:300]}")


def _format_time(now: datetime | None, pattern: str) -> str:
    if len(pattern) > 200 or re.search(r"%\D?\d{3}", pattern):
        raise ValueError("its date format is too long")
    return (now or datetime.now()).strftime(pattern)


def _brief(error: Exception) -> str:
    return str(error)[:300] or type(error).__name__
