"""Makes up a value from a JSON Schema, for dry runs. Patterns and the rarer keywords are not honoured."""

import math

from perdure.graph.schemas import arms
from perdure.graph.values import Json

TEXT = "sample"

_FORMATS = {
    "date": "2026-01-01",
    "date-time": "2026-01-01T00:00:00Z",
    "email": "sample@example.com",
    "time-span": "1s",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_MOST_VALUES = 2000


def of(schema: Json, root: Json) -> Json:
    """None where the schema allows anything."""
    return _sample(schema, root, 0, [_MOST_VALUES])


def _sample(schema: Json, root: Json, depth: int, left: list[int]) -> Json:
    arm: Json = next((arm for arm in arms(schema, root) if arm.get("type") != "null"), {})
    left[0] -= 1
    if "const" in arm:
        return arm["const"]
    if choices := arm.get("examples") or arm.get("enum"):
        return choices[0]
    kind, stop = arm.get("type", "object" if "properties" in arm else None), depth > 8 or left[0] < 0
    match next((name for name in kind if name != "null"), None) if isinstance(kind, list) else kind:
        case "string":
            return _FORMATS.get(
                arm.get("format", ""), TEXT.ljust(min(arm.get("minLength", 0), 1000), "s")[: arm.get("maxLength")]
            )
        case "integer" | "number" as name:
            low = max(1, arm.get("minimum", 1), arm.get("exclusiveMinimum", 0) + 1)
            value = min(low, arm.get("maximum", low), arm.get("exclusiveMaximum", math.inf) - 0.5)
            return math.floor(value) if name == "integer" else value
        case "boolean":
            return True
        case "array":
            count = 0 if stop else min(max(arm.get("minItems", 1), 1), arm.get("maxItems", 10), 10)
            return [_sample(arm.get("items", {}), root, depth + 1, left) for _ in range(count)]
        case "object":
            return {
                k: _sample(v, root, depth + 1, left) for k, v in ({} if stop else arm.get("properties", {})).items()
            }
    return None
