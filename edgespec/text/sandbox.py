"""A Jinja environment whose templates are bounded in time and memory.

Jinja's own sandbox keeps a template away from Python's internals, but lets it loop for ever or
build a string of any size. Here every step reports to a meter, and the few operations that can
grow a value many times over in one step are sized before they run.
"""

from __future__ import annotations

import functools
import re
import string
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

SECONDS = 2.0  # of this thread's processor time, so that a busy machine fails no template
# Gemma 4's and gpt-oss's templates look at all other messages for each one. So beyond this many,
# the time grows with their square, up to so many times.
_FEW_MESSAGES, _MOST_TIMES = 400, 10
_INTEGER_BITS = 4096
_SEARCH_STEPS = 1 << 32

# No chat template needs these, and each can pad without limit or take quadratic time.
_REFUSED_FILTERS = ("batch", "center", "pprint", "slice", "striptags", "urlize", "wordwrap")
_REFUSED_METHODS = frozenset(
    {"center", "encode", "expandtabs", "ljust", "rjust", "striptags", "to_bytes", "translate"}
    | {"zfill", "fromkeys"}
)
_QUADRATIC_SEARCHES = frozenset(
    {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}
)
_PERCENT_FIELD = re.compile(r"%(?:\(\w*\))?([-+ #0-9.*(]*)")
_OPEN_WIDTH = re.compile(r"[*({]|\d{4}")


class _Meter:
    """Limits for one rendering. They grow with the conversation that is rendered."""

    def __init__(self, inputs: object, messages: int) -> None:
        self._input_sizes: dict[int, int] = {}
        self._inputs = inputs  # keeps the ids above alive
        given = self.size(inputs, remember=True)
        self._value_limit = (1 << 20) + 8 * given
        # Templates that append to one string copy the conversation once for each message.
        self._total_left = min((1 << 25) + 4 * given * len(self._input_sizes), 1 << 31)
        self._seconds = SECONDS * min(max((messages / _FEW_MESSAGES) ** 2, 1), _MOST_TIMES)
        self._deadline = time.thread_time() + self._seconds

    def size(self, value: object, remember: bool = False) -> int:
        """Roughly the length of `value` when printed."""
        if isinstance(value, str):
            return len(value) + 1
        if isinstance(value, int):
            return 8 + value.bit_length() // 3
        if not isinstance(value, list | tuple | dict | set | ItemsView | KeysView | ValuesView):
            return 8
        total = self._input_sizes.get(id(value))
        if total is None:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            total = 8 + sum(self.size(part, remember) for part in parts)
            if remember:
                self._input_sizes[id(value)] = total
        return total

    def expect(self, size: int) -> None:
        if size > self._value_limit:
            raise SecurityError(f"it builds a value of over {self._value_limit:,} characters")

    def charge(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
            raise SecurityError("it computes too large a number")
        size = self.size(value)
        self.expect(size)
        self._total_left -= size
        if self._total_left < 0:
            raise SecurityError("it builds too much text")
        if time.thread_time() > self._deadline:
            raise SecurityError(f"it runs for more than {self._seconds:.2g} seconds")
        return value


_meter: ContextVar[_Meter] = ContextVar("template_meter")


@contextmanager
def metered(inputs: object, messages: int = 0) -> Iterator[_Meter]:
    """Templates of a BoundedEnvironment compile and render only inside this block."""
    meter = _Meter(inputs, messages)
    previous = _meter.set(meter)
    try:
        yield meter
    finally:
        _meter.reset(previous)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimiser would run code unmetered
        self.filters = {
            name: _metered_filter(name, function)
            for name, function in (self.filters | filters).items()
            if name not in _REFUSED_FILTERS
        }
        self.filters["_charged"] = pass_context(lambda _, value: _meter.get().charge(value))
        self.filters["_each_charged"] = pass_context(lambda _, values: _each_charged(values))
        self.globals["namespace"] = _OpaqueNamespace
        del self.globals["lipsum"]

    def compile_bounded(self, source: str) -> Template:
        tree = _Instrumenter().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        refused = attr in _REFUSED_METHODS and callable(value)
        return not refused and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            # Jinja passes the variables of enclosing loops as hidden keywords.
            named = [v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")]
            if method.__name__ == "join" and args:  # the filter's operands, swapped
                _check_growth("join", args[0], [subject])
            elif method.__name__ in ("format", "format_map"):
                _check_growth("str.format", subject, [*args, *named])
            else:
                _check_growth(method.__name__, subject, [*args, *named])
        return _meter.get().charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    meter.expect(meter.size(repeated) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (left.bit_length() - 1) * right > _INTEGER_BITS:
                raise SecurityError("it computes too large a number")
        elif operator == "%" and isinstance(left, str):
            _check_growth("format", left, [right])
        return meter.charge(super().call_binop(context, operator, left, right))


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # namespaces that share others would print at exponential length


def _each_charged(values: Iterable[Any]) -> Iterator[Any]:
    return map(_meter.get().charge, values)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # where the filtered value comes

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        subject = args[at]
        if name == "join" and isinstance(subject, Iterator):
            subject = list(subject)
        named = sorted(kwargs, key=lambda keyword: keyword != "old")  # as replace orders them
        _check_growth(name, subject, [*args[at + 1 :], *(kwargs[keyword] for keyword in named)])
        result = function(*args[:at], subject, *args[at + 1 :], **kwargs)
        if isinstance(result, Iterator):
            return _each_charged(result)
        return _meter.get().charge(result)

    return run


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a filter or string method whose result or running time would pass the limits."""
    meter = _meter.get()
    if not arguments:
        return
    widest = max(meter.size(argument) for argument in arguments)
    numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
    if name == "replace":
        meter.expect(str(subject).count(str(arguments[0])) * widest)
    elif name == "join":
        meter.expect(len(subject) * (widest - 1))
    elif name == "indent":
        meter.expect(len(str(subject).splitlines() or " ") * max([widest, *numbers]))
    elif name in ("format", "str.format"):
        if name == "format":
            fields = _PERCENT_FIELD.findall(str(subject))
        else:
            fields = [field or "" for _, _, field, _ in string.Formatter().parse(subject)]
        if any(map(_OPEN_WIDTH.search, fields)):
            raise SecurityError("it formats a field of unbounded width")
        meter.expect(len(fields) * max(widest, 1000))
    elif name in ("round", "tojson") and max([widest, *numbers]) > 32:
        raise SecurityError(f"it gives {name} too large a setting")
    elif name == "sum" and any(isinstance(start, list | tuple) for start in arguments):
        raise SecurityError("it sums lists")
    elif name in _QUADRATIC_SEARCHES and meter.size(subject) * widest > _SEARCH_STEPS:
        raise SecurityError(f"it gives {name} too much to search")


class _Instrumenter(NodeTransformer):
    """Routes through the meter the steps for which the environment has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_each_charged", node.iter)
            if node.recursive:  # loop(...) iterates without passing the line above
                node.test = _through("_charged", node.test or nodes.Const(True))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charged", part) for part in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_through("_charged", argument) for argument in node.args]
        builds = isinstance(node, nodes.Concat | nodes.List | nodes.Dict)
        builds |= isinstance(node, nodes.Tuple) and node.ctx == "load"
        builds |= isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if builds or isinstance(node, nodes.Compare | nodes.Test):
            return _through("_charged", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
