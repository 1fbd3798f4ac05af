"""Writes docs/commands.md and docs/api.md from the code. A test checks that they are up to date.

python tools/reference.py
"""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import edgespec
from edgespec.cli import app
from edgespec.loading import Loading
from edgespec.runtime.results import TokenLogprob
from edgespec.runtime.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by tools/reference.py. Change the code, and run that. -->"
MEMBERS = (
    *("generate", "generate_many", "stream", "agenerate", "astream", "tokenize", "detokenize"),
    *("score", "logits", "reset", "close", "name", "backend", "context", "stop_tokens"),
)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def flag_row(parameter: Any) -> list[str]:
    name = (parameter.metavar or parameter.name).upper()
    if parameter.param_type_name == "option":
        takes = "" if parameter.is_flag else " " + (parameter.metavar or name.rpartition("_")[2])
        name = ", ".join(parameter.opts + parameter.secondary_opts) + takes
    unset = parameter.default is None or parameter.default is False or parameter.default == ""
    default = "required" if parameter.required else "" if unset else f"`{parameter.default}`"
    variable = f" Or set `{parameter.envvar}`." if parameter.envvar else ""
    return [f"`{name}`", default, one_line(parameter.help) + variable]


def commands() -> Iterator[str]:
    yield "# Commands"
    yield NOTICE
    yield "Exit status 2 is bad usage, and 1 any other failure."
    yield "`edgespec --version` prints the version."
    for name, command in typer.main.get_command(app).commands.items():
        yield f"## `edgespec {name}`"
        yield one_line(command.help)
        parameters = sorted(command.params, key=lambda each: each.param_type_name)
        yield table(("Argument or flag", "Default", "Meaning"), map(flag_row, parameters))


def options(declared: Any) -> str:
    def row(field: dataclasses.Field[Any]) -> list[str]:
        default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
        return [f"`{field.name}`", default, field.metadata["meaning"]]

    return table(("Name", "Default", "Meaning"), map(row, dataclasses.fields(declared)))


def member_row(name: str) -> list[str]:
    member = getattr(edgespec.Model, name)
    if not isinstance(member, property):
        given = [*inspect.signature(member).parameters.values()][1:]
        shown = [str(p.replace(annotation=p.empty)) for p in given if p.kind != p.KEYWORD_ONLY]
        name += f"({', '.join(shown + ['**keywords'] * (len(shown) < len(given)))})"
    return [f"`{name}`", one_line(member.__doc__)]


def fields(record: type) -> str:
    """A field's meaning is the comment beside it."""
    found = re.findall(r"(?m)^    (\w+): ([^=#\n]+).*?(?:# (.*))?$", inspect.getsource(record))
    rows = [[f"`{name}`", f"`{kind.strip()}`", meaning] for name, kind, meaning in found]
    for name, member in vars(record).items():
        if isinstance(member, property):
            kind = member.fget.__annotations__["return"].__name__
            rows.append([f"`{name}`", f"`{kind}`", one_line(member.__doc__)])
    return table(("Field", "Type", "Meaning"), rows)


def api() -> Iterator[str]:
    yield from ("# Python API", NOTICE, "[Use edgespec from Python](python.md) has examples.")
    yield from ("## `edgespec.load`", one_line(Loading.__doc__), options(Loading))
    yield from ("## `edgespec.export_model`", one_line(edgespec.export_model.__doc__))
    yield from ("## `Model`", table(("Member", "Meaning"), map(member_row, MEMBERS)))
    yield from ("## Keywords of `generate` and the other calls", options(Settings))
    for record in (edgespec.Result, edgespec.Chunk, edgespec.Stats, TokenLogprob):
        yield from (f"## `{record.__name__}`", fields(record))
    for method in (edgespec.SkipDecode, edgespec.LoRADrop):
        yield from (f"## `{method.__name__}`", one_line(method.__doc__), options(method))
    yield from ("## `EdgespecError`", one_line(edgespec.EdgespecError.__doc__))


def pages() -> dict[str, str]:
    return {f"{page.__name__}.md": "\n\n".join(page()) + "\n" for page in (commands, api)}


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
