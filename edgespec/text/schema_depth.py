"""How deep a JSON schema goes, through its references. llguidance compiles one by recursion."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_DEFINITIONS = ("$defs", "definitions")
_VALUES = ("const", "enum")


def subschemas(schema: Schema, *, definitions: bool = True) -> Iterator[tuple[Schema, int]]:
    """The schema and all that lie in it, each with its level. Any object may be referred to."""
    waiting: list[tuple[Any, int]] = [(schema, 1)]
    while waiting:
        node, level = waiting.pop()
        if isinstance(node, list):
            waiting += [(member, level) for member in node]
        elif isinstance(node, dict):
            yield node, level
            for key, value in node.items():
                if key in _VALUES or (key in _DEFINITIONS and not definitions):
                    continue
                named = key in _BY_NAME + _DEFINITIONS and isinstance(value, dict)
                waiting.append((list(value.values()) if named else value, level + 1))


def referred_to(root: Schema) -> list[Schema]:
    references = {str(node["$ref"]) for node, _ in subschemas(root) if "$ref" in node}
    return list(filter(None, (_resolve(root, reference) for reference in references)))


def depth_bound(root: Schema) -> int:
    """No chain of subschemas is longer, if it follows each reference once."""
    heights: dict[int, int] = {}
    edges: dict[int, set[int]] = {}
    waiting = [root]
    while waiting:
        if (key := id(target := waiting.pop())) in heights:
            continue
        heights[key], edges[key] = 0, set()
        for node, level in subschemas(target, definitions=False):
            heights[key] = max(heights[key], level)
            rebases = node is not root and _has_address(node)
            following = _resolve(root, node["$ref"]) if isinstance(node.get("$ref"), str) else {}
            if rebases or following is None:
                return _bound_for_any_references(root)
            if following:
                edges[key].add(id(following))
                waiting.append(following)
    deepest: dict[int, int] = {}
    for circle in _circles(edges):
        beyond = (deepest.get(after, 0) for key in circle for after in edges[key])
        deepest |= dict.fromkeys(
            circle, max(beyond, default=0) + sum(map(heights.__getitem__, circle))
        )
    return deepest[id(root)]


def endless_reference(root: Schema) -> str | None:
    """A reference that no finite value fits, since each way through it leads back to it."""
    references = {n["$ref"] for n, _ in subschemas(root) if isinstance(n.get("$ref"), str)}
    endless = {reference: _resolve(root, reference) for reference in references}

    def can_end(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        needed = [*members(node, "allOf")]
        if node.get("type") == "object" and isinstance(named := node.get("properties", {}), dict):
            others = True if "patternProperties" in node else node.get("additionalProperties", True)
            needed += [named.get(str(key), others) for key in members(node, "required")]
            if node.get("minProperties"):
                needed.append({"anyOf": [*named.values(), *[others] * (others is not False)]})
        if node.get("type") == "array" and isinstance(least := node.get("minItems"), int):
            needed += [*members(node, "prefixItems"), node.get("items")][: max(least, 0)]
        choices = filter(None, (members(node, keyword) for keyword in ("anyOf", "oneOf")))
        return (
            str(node.get("$ref")) not in endless
            and all(map(can_end, needed))
            and all(any(map(can_end, branches)) for branches in choices)
        )

    while ending := [reference for reference, node in endless.items() if can_end(node)]:
        for reference in ending:
            del endless[reference]
    reached, waiting = set[str](), [root]
    while endless and waiting:
        nodes = subschemas(waiting.pop(), definitions=False)
        new = {str(node.get("$ref")) for node, _ in nodes} & references - reached
        reached |= new
        waiting += filter(None, (_resolve(root, reference) for reference in new))
    return min(reached & endless.keys(), default=None)


def members(node: Schema, keyword: str) -> Any:
    return found if isinstance(found := node.get(keyword), dict | list) else ()


def _bound_for_any_references(root: Schema) -> int:
    """For references by anchor or by address: each may lead to all the others, once."""
    deepest: dict[tuple[int, str | None], int] = {}  # by the schema that it is relative to
    waiting: list[tuple[Any, int, int]] = [(root, 1, 0)]
    while waiting:
        node, level, base = waiting.pop()
        if isinstance(node, dict):
            base = id(node) if _has_address(node) else base
            key = (base, node["$ref"]) if isinstance(node.get("$ref"), str) else (0, None)
            deepest[key] = max(deepest.get(key, 0), level)
            waiting += [
                (v, level + (k not in _BY_NAME + _DEFINITIONS), base) for k, v in node.items()
            ]
        elif isinstance(node, list):
            waiting += [(member, level, base) for member in node]
    return sum(deepest.values())


def _has_address(node: Schema) -> bool:
    return any(isinstance(node.get(key), str) for key in ("$id", "id"))


def _resolve(root: Schema, reference: str) -> Schema | None:
    """None unless it is a JSON pointer that leads somewhere."""
    if reference not in ("", "#") and not reference.startswith("#/"):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name)] if isinstance(node, list) else node[name]
    except (LookupError, TypeError, ValueError):
        return None
    return node if isinstance(node, dict) else {}


def _circles(edges: dict[int, set[int]]) -> Iterator[list[int]]:
    """Strongly connected components, each after those that it leads to (Gabow's algorithm)."""
    places: dict[int, int] = {}
    settled: set[int] = set()
    path: list[int] = []
    roots: list[int] = []
    work = [(next(iter(edges)), False)]
    while work:
        key, leaving = work.pop()
        if leaving and roots[-1] == places[key]:
            circle, path[roots.pop() :] = path[places[key] :], []
            settled.update(circle)
            yield circle
        elif key not in places:
            places[key] = len(path)
            roots.append(len(path))
            path.append(key)
            work += [(key, True), *((after, False) for after in edges[key])]
        elif not leaving and key not in settled:
            while roots[-1] > places[key]:
                roots.pop()
