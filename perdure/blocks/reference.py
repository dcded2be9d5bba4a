"""The installed blocks as people and forms read about them."""

import inspect
import json
from typing import Any

from pydantic import BaseModel, Field

from perdure.blocks.block import Effect
from perdure.blocks.registry import Registry
from perdure.graph.plan import ERROR


class BlockEntry(BaseModel):
    id: str
    category: str
    description: str
    effect: Effect = Field(description="Some blocks choose by their inputs; the description then says how.")
    provider: str | None
    cost: float = Field(description="Credits for each step, unless the block charges by use.")
    cost_per_second: float = 0
    cost_per_byte: float = Field(default=0, description="Of its inputs, as JSON.")
    sensitive: bool
    inputs: dict[str, Any] = Field(
        description="JSON Schema. `format` hints at a widget: template, time-span, uri, file."
    )
    outputs: dict[str, Any] = Field(description="JSON Schema. `x-stream` and `x-branch` mark pins.")


def entries(registry: Registry) -> list[BlockEntry]:
    return [
        BlockEntry(
            id=block_id,
            category=block.category,
            description=inspect.cleandoc(block.__doc__ or ""),
            effect=block.effect,
            provider=block.provider.name if block.provider else None,
            cost=float(block.cost),
            cost_per_second=float(block.rates.second),
            cost_per_byte=float(block.rates.byte),
            sensitive=block.sensitive,
            inputs=registry[block_id].inputs,
            outputs=registry[block_id].outputs,
        )
        for block_id, block in sorted(registry.blocks.items())
        if not registry[block_id].internal
    ]


def pins(entry: BlockEntry) -> list[tuple[str, str, str, str, str]]:
    """For each pin: its name, direction, type, default and meaning."""
    rows = []
    for name, schema in entry.inputs["properties"].items():
        default = (
            json.dumps(schema["default"], ensure_ascii=False) if schema.get("default") not in (None, "", [], {}) else ""
        )
        default = "required" if name in entry.inputs.get("required", ()) else default
        rows.append((name, "in", _type(schema), default, schema.get("description", "")))
    for name, schema in entry.outputs["properties"].items():
        side = "streams" if schema.get("x-stream") else "branch" if schema.get("x-branch") else "out"
        rows += [] if name == ERROR else [(name, side, _type(schema), "", schema.get("description", ""))]
    return rows


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(_type(arm) for arm in schema["anyOf"] if arm.get("type") != "null"))
    if "enum" in schema:
        return " ".join(
            json.dumps(choice)[1:-1] if isinstance(choice, str) else str(choice) for choice in schema["enum"]
        )
    name = schema.get("format") or schema.get("type") or schema.get("$ref", "any").rpartition("/")[2].lower()
    return {"array": "list", "time-span": "duration", "uri": "URL"}.get(name, str(name))
