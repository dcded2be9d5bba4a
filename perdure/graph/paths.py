"""Paths into values: `body.items[0].name`, `body.items.0.name`, `inputs["Wind Speed"]`.

A number is an index on a list and a key on an object; a quoted part is always a key.
"""

import json
import re
from collections.abc import Iterable
from typing import TypeAlias

from perdure.graph.values import MAX_DEPTH, Json, kind_of, shown, spoken

Path: TypeAlias = tuple[str | int, ...]

MAX_TARGET_INDEX = 999

_PART = re.compile(
    r"""\.(?P<plain>[^.\[\]"]+)|\[(?:(?P<index>[0-9]{1,9})|(?P<json>"(?:[^"\\]|\\.)*")|'(?P<raw>[^']*)')\]"""
)
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_PLAIN = re.compile(r"[^\W\d][\w-]*")


class PathError(ValueError):
    """A path that cannot be read, or that does not fit its value."""


def parse(text: str) -> Path:
    rest = text if text.startswith("[") else "." + text
    parts: list[str | int] = []
    at = 0
    while at < len(rest):
        if not (part := _PART.match(rest, at)) or len(parts) == MAX_DEPTH:
            raise PathError(f"{shown(text)} is not a path.")
        at = part.end()
        if part["plain"] is not None:
            parts.append(int(part["plain"]) if _INDEX.fullmatch(part["plain"]) else part["plain"])
        elif part["index"] is not None:
            parts.append(int(part["index"]))
        elif part["raw"] is not None:
            parts.append(part["raw"])
        else:
            try:
                parts.append(json.loads(part["json"]).encode().decode())
            except ValueError:
                raise PathError(f"{shown(text)} is not a path.") from None
    return tuple(parts)


def show(path: Iterable[str | int]) -> str:
    """The text that `parse` reads back as this path."""
    text = "".join(
        f".{part}" if isinstance(part, str) and _PLAIN.fullmatch(part) else f"[{json.dumps(part, ensure_ascii=False)}]"
        for part in path
    )
    return text.removeprefix(".")


def overlap(one: Path, other: Path) -> bool:
    """Whether one of two places lies within the other."""
    return one[: len(other)] == other[: len(one)]


def select(value: Json, path: Path) -> Json:
    """The part of a value at a path. Raises PathError if there is none."""
    for part in path:
        if isinstance(value, dict) and str(part) in value:
            value = value[str(part)]
        elif isinstance(value, list) and isinstance(part, int) and part < len(value):
            value = value[part]
        elif isinstance(value, list) and isinstance(part, int):
            raise PathError(f"the list has no item {part}")
        elif isinstance(value, dict):
            raise PathError(f"the object has no key {shown(str(part))}")
        else:
            raise PathError(f"{spoken(kind_of(value))} has no part {shown(part)}")
    return value


def overlay(base: Json, path: Path, value: Json) -> Json:
    """A copy of `base` with `value` at `path`. Only the containers along the path are copied."""
    if not path:
        return value
    part, rest = path[0], path[1:]
    if base is None:
        base = [] if isinstance(part, int) else {}
    if isinstance(base, dict):
        return {**base, str(part): overlay(base.get(str(part)), rest, value)}
    if isinstance(base, list) and isinstance(part, int):
        items = base + [None] * (part + 1 - len(base))
        items[part] = overlay(items[part], rest, value)
        return items
    raise PathError(f"{spoken(kind_of(base))} cannot take a part {shown(part)}")


def underlay(base: Json, extra: Json) -> Json:
    """`base`, with those parts of `extra` that it lacks."""
    if not (isinstance(base, dict) and isinstance(extra, dict)):
        return base
    return base | {key: underlay(base[key], value) if key in base else value for key, value in extra.items()}
