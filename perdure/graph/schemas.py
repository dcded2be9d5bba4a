"""The little that wiring needs to know of a JSON Schema: which kinds of value can stand at a path."""

from perdure.graph.paths import Path
from perdure.graph.values import Json

ANY = frozenset(("null", "boolean", "number", "string", "list", "object"))
_KINDS = {"integer": "number", "array": "list"}


def of_input(type_name: str) -> Json:
    """The schema of a graph input's declared type."""
    return {} if type_name == "any" else {"type": {"list": "array", "file": "object"}.get(type_name, type_name)}


def kinds_at(schema: Json, path: Path) -> frozenset[str]:
    """Empty if no value of the schema has such a part."""
    return frozenset().union(*map(_kinds, arms_at(schema, path)))


def arms_at(schema: Json, path: Path) -> list[Json]:
    found = arms(schema, schema)
    for part in path:
        found = [inner for arm in found for child in _children(arm, part) for inner in arms(child, schema)]
    return found


def arms(schema: Json, root: Json, depth: int = 0) -> list[Json]:
    if not isinstance(schema, dict) or depth > 20:
        return [] if schema is False else [{}]
    if "$ref" in schema:
        return arms(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}), root, depth + 1)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [arm for choice in choices for arm in arms(choice, root, depth + 1)]
    return [schema]


def _kinds(arm: Json) -> frozenset[str]:
    names = arm.get("type")
    if names is None:
        return ANY
    return frozenset(_KINDS.get(name, name) for name in ([names] if isinstance(names, str) else names))


def _children(arm: Json, part: str | int) -> list[Json]:
    kinds, children = _kinds(arm), []
    if "object" in kinds:
        children.append(arm.get("properties", {}).get(str(part), arm.get("additionalProperties", {})))
    if "list" in kinds and isinstance(part, int):
        children.append(arm.get("items", {}))
    return children
