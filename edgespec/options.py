"""Declares an option once: its default, its meaning and its check.

The Python API, the commands' flags and the reference pages all follow from such declarations.
"""

import dataclasses
import functools
import inspect
import json
import math
import numbers
import os
import typing
from collections.abc import Callable, Collection
from typing import Any, Concatenate, ParamSpec, TypeVar

from edgespec.errors import UsageError

REQUIRED = dataclasses.MISSING
Check = Callable[[str, Any], object]  # of a name and a value
P = ParamSpec("P")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Given = TypeVar("Given")
Outcome = TypeVar("Outcome")


def option(default: Any, meaning: str, check: Check | None = None, **flag: Any) -> Any:
    """A dataclass's field. `flag` says how its flag differs: see `edgespec.cli.flags`."""
    metadata = {"meaning": meaning, "check": check, "flag": flag}
    return dataclasses.field(default=default, metadata=metadata)


def check_options(options: Any, spell: Callable[[str], str] = str) -> None:
    for field in dataclasses.fields(options):
        value, check = getattr(options, field.name), field.metadata.get("check")
        if check and not (value is None and type(None) in typing.get_args(field.type)):
            check(spell(field.name), value)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def taking(
    options: Callable[P, Options],
) -> Callable[
    [Callable[[Owner, Given, Options], Outcome]], Callable[Concatenate[Owner, Given, P], Outcome]
]:
    """Lets a method's callers give its last argument as keywords, which `help` then lists."""
    keywords = inspect.signature(options).parameters

    def decorate(method: Callable[..., Outcome]) -> Any:
        @functools.wraps(method)
        def with_keywords(*arguments: Any, **given: Any) -> Outcome:
            chosen = {name: given.pop(name) for name in keywords if name in given}
            if unknown := given.keys() - {own[1].name}:
                raise UsageError(f"unknown setting {min(unknown)!r}")
            return method(*arguments, **given, **{own[2].name: options(**chosen)})  # type: ignore[call-arg]

        signature = inspect.signature(method)
        own = list(signature.parameters.values())
        shown = signature.replace(parameters=[*own[:2], *keywords.values()])
        with_keywords.__signature__ = shown  # type: ignore[attr-defined]
        return with_keywords

    return decorate


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r:.80}")


def check_number(name: str, value: Any, least: float, most: float) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        raise UsageError(f"{name} must be a number from {least} to {most}, not {value!r:.80}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r:.80}")


def whole(least: int, most: float = math.inf) -> Check:
    return functools.partial(check_integer, least=least, most=most)


def between(least: float, most: float) -> Check:
    return functools.partial(check_number, least=least, most=most)


def one_of(choices: Collection[str]) -> Check:
    return functools.partial(check_choice, choices=choices)


def true_or_false(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r:.80}")


def json_object(flag: str) -> Callable[[str | None], Any]:
    """Parses a flag's text."""

    def parse(text: str | None) -> Any:
        try:
            return None if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{flag} takes a JSON object: {error}") from None

    return parse


def a_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or not value:
        raise UsageError(f"{name} must be a path, not {value!r:.80}")


def a_function(name: str, value: object) -> None:
    if not callable(value):
        raise UsageError(f"{name} must be a function, not {value!r:.80}")


def of_type(kind: type, what: str) -> Check:
    def check(name: str, value: object) -> None:
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be {what}, not {value!r:.80}")

    return check
