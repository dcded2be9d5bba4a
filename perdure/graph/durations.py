"""Lengths of time as users write them: `500ms`, `30s`, `1h30m`, `3d`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from perdure.graph.explain import mistake
from perdure.graph.values import Json, shown

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(ms|s|m|h|d|w)")
_WHOLE = re.compile(rf"(?:{_PART.pattern} ?){{1,6}}")
MAX_SECONDS = 3650 * 86_400


def seconds(duration: str) -> float:
    """The length of a duration that has been validated."""
    return sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(duration))


def _checked(value: Json) -> str:
    if not isinstance(value, str) or not _WHOLE.fullmatch(value):
        raise mistake(f"{shown(value)} is not a duration.", "Write a number and a unit: 500ms, 30s, 5m, 2h, 3d or 1w.")
    if seconds(value) > MAX_SECONDS:
        raise mistake(f"{shown(value)} is too long.", "Use at most 3650d.")
    return value


def _positive(value: Json) -> str:
    if seconds(duration := _checked(value)) < 0.001:
        raise mistake(f"{shown(value)} is too short.", "Use at least 1ms.")
    return duration


_HINT = Field(json_schema_extra={"format": "time-span"})
Duration = Annotated[str, BeforeValidator(_checked), _HINT]
PositiveDuration = Annotated[str, BeforeValidator(_positive), _HINT]
