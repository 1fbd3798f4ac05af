"""Makes a command's flags from the dataclasses that declare its options.

An option's `flag` may give its `names`, a `metavar`, another `type` or `initial` value, a way to
`parse` its text, or say that it is `absent`.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edgespec.options import REQUIRED, as_flag

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
System = Annotated[str | None, Option(help="A system message to begin with.")]

_PLAIN_TYPES = (bool, int, float, str, bool | None, int | None, float | None, Path | None)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass becomes its flags, less any named with `Annotated`."""
    groups: dict[str, tuple[Any, list[dataclasses.Field[Any]]]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind, *left_out = typing.get_args(parameter.annotation) or [parameter.annotation]
        if not dataclasses.is_dataclass(kind):
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        fields = [f for f in dataclasses.fields(kind) if f.name not in left_out]
        groups[name] = kind, (fields := [f for f in fields if "absent" not in f.metadata["flag"]])
        parameters += [_parameter(field, panel=name.capitalize()) for field in fields]

    @functools.wraps(command)
    def with_groups(**given: Any) -> None:
        for name, (kind, fields) in groups.items():
            values = {
                f.name: f.metadata["flag"].get("parse", _same)(given.pop(f.name)) for f in fields
            }
            given[name] = kind(**values)
        command(**given)

    with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_groups.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_groups


def _parameter(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    flag, name = field.metadata["flag"], field.name
    shown = {"help": field.metadata["meaning"], "metavar": flag.get("metavar")}
    if field.default is REQUIRED:
        kind = Annotated[str, Argument(**shown)]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind)
    read_as = flag.get("type", field.type if field.type in _PLAIN_TYPES else str | None)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if "parse" in flag else flag.get("initial", field.default),
        annotation=Annotated[
            read_as, Option(flag.get("names", as_flag(name)), rich_help_panel=panel, **shown)
        ],
    )


def _same(value: object) -> object:
    return value
