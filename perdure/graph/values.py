"""The values that travel on wires: plain JSON that every store and wire format here can carry unchanged."""

import hashlib
import json
import math
import re
from typing import Any, TypeAlias

Json: TypeAlias = Any

MAX_DEPTH = 100
MAX_INTEGER_BITS = 10_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "list",
    dict: "object",
}
_SPOKEN = {
    "null": "null",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "list": "a list",
    "object": "an object",
    "file": "a file",
}


def kind_of(value: Json) -> str:
    return _KINDS.get(type(value), type(value).__name__)


def spoken(kind: str) -> str:
    """A kind as a message says it."""
    return _SPOKEN.get(kind, kind)


def shown(value: Json, width: int = 60) -> str:
    """A value as a message quotes it: short, and on one line."""
    if isinstance(value, list | dict):
        return spoken(kind_of(value))
    text = json.dumps(value[: width + 1] if isinstance(value, str) else value, ensure_ascii=False, default=repr)
    return _SURROGATE.sub("\ufffd", text if len(text) <= width else text[:width] + "…")


def flaw(value: Json) -> str | None:
    """Why a value cannot travel, as the end of a sentence, or None if it can."""
    level, depth = [value], 0
    while level:
        if depth > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        below: list[Json] = []
        keys: set[Json] = set()  # Rows share theirs, so each is checked once.
        for item in level:
            kind = type(item)
            if kind is str:
                if not item.isascii() and _SURROGATE.search(item):
                    return "holds text that is not valid Unicode"
            elif kind is dict:
                keys.update(item)
                below += item.values()
            elif kind is list:
                below += item
            elif kind is float and not math.isfinite(item):
                return "holds a number that is not finite"
            elif kind is int and item.bit_length() > MAX_INTEGER_BITS:
                return f"holds a whole number of more than {MAX_INTEGER_BITS:,} bits"
            elif kind not in _KINDS:
                return f"holds a {kind.__name__}, which is not JSON"
        if any(type(key) is not str for key in keys):
            return "holds an object whose keys are not all text"
        level, depth = [*below, *keys] if keys else below, depth + 1
    return None


def digest(value: Json) -> str:
    """The same for equal values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
