"""Tool calls in each form that models write: JSON, XML, Python, Gemma 4's and Mistral's."""

import ast
import json
import re
import secrets
import string
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.text.markers import GEMMA_QUOTE, Markers

Call = dict[str, Any]  # as in OpenAI's chat API, with the arguments as JSON text
Functions = Mapping[str, Mapping[str, Any]]  # the tools' definitions, by name
_Found = tuple[list[tuple[Any, Any]], str]  # names with their arguments, and the text after them

_JSON = json.JSONDecoder(strict=False)  # models put real line ends in strings
_ANOTHER_JSON = re.compile(r'[\s;,]*(?=\{\s*"(?:name|type)")')
_MISTRAL = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_XML_FUNCTION = re.compile(r"<function=([^<>]+)>")
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^<>]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))", re.DOTALL
)
_GEMMA = re.compile(r"call:([\w.:-]+)(?=\{)")
_GEMMA_KEY = re.compile(r"""([{,])\s*["']?([^\s{}\[\],:][^{}\[\],:]*?)["']?:""")
# A string, or the name of a function or an argument.
_PYTHON_PIECE = re.compile(
    r"""("{3}|'{3}|["'])(?:\\.|[^\\])*?(?:\1|\\?\Z)|(?<![\w.-])[\w.-]++(?=\s*+[(=])""", re.DOTALL
)
_CONSTANTS = {"true": True, "false": False, "null": None}
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def parse_calls(body: str, functions: Functions) -> tuple[list[Call], str] | None:
    """The calls that `body` begins with, and the rest. None unless all are valid and known."""
    body = body.lstrip()
    try:
        if body.startswith("<"):
            found, rest = _xml(body, functions)
        elif named := _MISTRAL.match(body):
            arguments, end = _JSON.raw_decode(body, named.end())
            found, rest = [(named[1], arguments)], body[end:]
        elif named := _GEMMA.match(body):
            found, rest = [(named[1], _gemma_value(body[named.end() :]))], ""
        else:
            found, rest = _json(body) if re.match(r"\[?\s*\{", body) else _python(body)
        calls = [make_call(name, arguments, functions) for name, arguments in found]
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return (calls, rest) if calls else None


def make_call(name: object, arguments: object, functions: Functions) -> Call:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(name, str) or name not in functions or not isinstance(arguments, dict):
        raise ValueError("not a call to a known tool")
    # Mistral's templates refuse any id but nine letters and digits.
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    encoded = encoded.encode(errors="backslashreplace").decode()  # half a surrogate pair
    return {"id": id, "type": "function", "function": {"name": name, "arguments": encoded}}


def written_calls(calls: Sequence[Call], markers: Markers) -> str:
    """As the model would have written them. Here their arguments are dictionaries."""
    functions, (opener, closer) = [call["function"] for call in calls], markers.call
    if opener == "<|tool_call_start|>":
        spelt = (
            f"{f['name']}({', '.join(f'{k}={v!r}' for k, v in f['arguments'].items())})"
            for f in functions
        )
        return f"{opener}[{', '.join(spelt)}]{closer}"
    objects = [
        json.dumps({"name": f["name"], "arguments": f["arguments"]}, ensure_ascii=False)
        for f in functions
    ]
    if closer:
        return "\n".join(f"{opener}\n{each}\n{closer}" for each in objects)
    return f"{opener}[{', '.join(objects)}]" if opener else "\n".join(objects)


def _json(body: str) -> _Found:
    objects, end = [], 0
    while not end or (gap := _ANOTHER_JSON.match(body, end)):
        value, end = _JSON.raw_decode(body, gap.end() if end and gap else 0)
        objects += value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError("not an object")
    found = [(o.get("name"), o.get("arguments", o.get("parameters", {}))) for o in objects]
    return found, body[end:]


def _xml(body: str, functions: Functions) -> _Found:
    found: list[tuple[Any, Any]] = []
    while named := _XML_FUNCTION.match(body := body.lstrip()):
        name, arguments, end = named[1].strip(), {}, named.end()
        schemas = (functions.get(name, {}).get("parameters") or {}).get("properties")
        while parameter := _XML_PARAMETER.match(body, end):
            key, end = parameter[1].strip(), parameter.end()
            schema = schemas.get(key) if isinstance(schemas, dict) else None
            arguments[key] = _typed(parameter[2], _kinds(schema))
        if not (body := body[end:].lstrip()).startswith("</function>"):
            raise ValueError("the function is not closed")
        found.append((name, arguments))
        body = body.removeprefix("</function>")
    return found, body


def _kinds(schema: Any) -> set[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type") or []
    kinds = {named} if isinstance(named, str) else set(named)
    kinds |= {"string" for value in schema.get("enum") or () if isinstance(value, str)}
    return kinds.union(*map(_kinds, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))


def _typed(text: str, kinds: set[str]) -> Any:
    """XML does not tell a string from a number, so the tool's schema has to."""
    for read in (json.loads, lambda text: _literal(_expression(text))):
        try:
            value = read(text)
        except (ValueError, TypeError, SyntaxError):
            continue
        kind = "null" if value is None else _KINDS.get(type(value))
        fits = kind in kinds or (kind == "integer" and "number" in kinds)
        return value if kind and (fits or "string" not in kinds) else text
    return text


def _python(body: str) -> _Found:
    """Unlike in Python, a name may be `from` or `get-time`, and any string may span lines."""
    names: dict[str | None, str] = {}

    def as_python(piece: re.Match[str]) -> str:
        if piece[1]:
            return piece[0].replace("\n", "\\n").replace("\r", "\\r")
        names[stand_in := f"_{len(names)}"] = piece[0]
        return stand_in

    tree = _expression(_PYTHON_PIECE.sub(as_python, body))
    found: list[tuple[Any, Any]] = []
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError("not a call with keywords")
        arguments = {names.get(k.arg, k.arg): _literal(k.value) for k in call.keywords}
        found.append((names.get(ast.unparse(call.func)), arguments))
    return found, ""


def _expression(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.parse(text.strip(), mode="eval").body


def _literal(node: ast.expr) -> Any:
    """A Python literal, in which JSON's constants may stand."""
    match node:
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return {k and _literal(k): _literal(v) for k, v in zip(keys, values, strict=True)}
    return ast.literal_eval(node)


def _gemma_value(text: str) -> Any:
    """JSON, but keys are bare, and strings lie unescaped between two marks."""
    parts = text.split(GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        re.sub(r"(?<=[:,\[])None\b", "null", _GEMMA_KEY.sub(r'\1"\2":', part))
        for part in parts[::2]
    )
    return json.loads("".join(parts))
