"""Turns pydantic's findings into what a user is told: where, what, and how to fix it."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails, PydanticCustomError

from perdure.graph.paths import Path
from perdure.graph.values import Json, kind_of, shown, spoken

_EXPECTED = {
    "string_type": "string",
    "int_type": "integer",
    "int_from_float": "integer",
    "int_parsing": "integer",
    "float_type": "number",
    "float_parsing": "number",
    "finite_number": "number",
    "bool_type": "boolean",
    "list_type": "list",
    "dict_type": "object",
    "model_type": "object",
    "model_attributes_type": "object",
}
_BOUNDS = {
    "greater_than": ("small", "above"),
    "greater_than_equal": ("small", "of at least"),
    "less_than": ("large", "below"),
    "less_than_equal": ("large", "of at most"),
}


class Finding(NamedTuple):
    path: Path
    code: str
    message: str
    hint: str = ""


def mistake(message: str, hint: str = "") -> PydanticCustomError:
    """An error for a validator to raise, worded for the user."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "hint": hint})


def listed(names: Iterable[str], last: str = "and", most: int = 12) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items) or "none"


def suggest(name: object, choices: Iterable[str], lead: str) -> str:
    """A hint for a wrong name: the nearest right one, then all of them after `lead`."""
    choices = list(choices)
    near = difflib.get_close_matches(str(name)[:100], choices[:300], n=1)
    return (f'Did you mean "{near[0]}"? ' if near else "") + f"{lead} {listed(choices)}."


def findings(errors: Iterable[ErrorDetails], data: Json) -> Iterator[Finding]:
    """One finding for each place in `data`, however many arms of a union refused it."""
    places: dict[Path, list[ErrorDetails]] = {}
    for detail in errors:
        places.setdefault(_place(detail, data), []).append(detail)
    for path, details in places.items():
        wrong_kind = [detail for detail in details if detail["type"] in _EXPECTED]
        if len(wrong_kind) < len(details):
            yield Finding(path, *_worded(next(d for d in details if d["type"] not in _EXPECTED), path))
        elif not any(len(other) > len(path) and other[: len(path)] == path for other in places):
            yield Finding(path, "invalid-value", *_wrong_kind(wrong_kind))


def _place(detail: ErrorDetails, data: Json) -> Path:
    """Pydantic's location, less the labels that it adds for unions and for short forms that were spelled out."""
    path: list[str | int] = []
    for part in detail["loc"]:
        if (isinstance(data, dict) and part in data) or (
            isinstance(data, list) and isinstance(part, int) and part < len(data)
        ):
            path.append(part)
            data = data[part]  # type: ignore[index]
    return (*path, detail["loc"][-1]) if detail["type"] == "missing" and detail["loc"] else tuple(path)


def _wrong_kind(details: list[ErrorDetails]) -> tuple[str, str]:
    value = details[0]["input"]
    kinds = list(dict.fromkeys(_EXPECTED[detail["type"]] for detail in details))
    if "number" in kinds and "integer" in kinds:
        kinds.remove("integer")
    wanted = listed(map(spoken, kinds), "or")
    got = f"the text {shown(value)}" if isinstance(value, str) else shown(value)
    quote = "string" in kinds and kind_of(value) in ("integer", "number", "boolean")
    return f"Expected {wanted}, but got {got}.", "Put it in quotes." if quote else f"Give {wanted}."


def _worded(detail: ErrorDetails, path: Path) -> tuple[str, str, str]:
    context: dict[str, Any] = detail.get("ctx", {})
    value = shown(detail["input"])
    match detail["type"]:
        case "missing" if path:
            return "missing-key", f'"{path[-1]}" is missing.', f'Add "{path[-1]}".'
        case "missing":
            return "missing-key", "The body is missing.", "Send a JSON object."
        case "extra_forbidden":
            return "unknown-key", f"{shown(path[-1])} is not a key that can stand here.", "Remove it."
        case "mistake":
            return "invalid-value", context["message"], context["hint"]
        case "literal_error" | "enum":
            return "invalid-value", f"{value} is not allowed.", f"Use {context['expected']}.".replace("'", "")
        case bound if bound in _BOUNDS:
            size, relation = _BOUNDS[bound]
            limit = next(iter(context.values()))
            return "invalid-value", f"{value} is too {size}.", f"Use a number {relation} {float(limit):,.15g}."
        case _:
            return "invalid-value", detail["msg"].removeprefix("Value error, ").rstrip(".") + ".", "Correct the value."
