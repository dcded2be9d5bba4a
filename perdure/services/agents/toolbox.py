"""Describes nodes to a model as tools. A tool's parameters are what its node leaves unset, and nothing else."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from perdure.blocks.block import NOT_FOR_MODELS
from perdure.blocks.registry import Registry
from perdure.blocks.templates import names_needed
from perdure.graph.paths import Path, parse
from perdure.graph.plan import Graph, Input, Node, Plan
from perdure.graph.schemas import of_input
from perdure.graph.tools import TURN
from perdure.graph.values import Json


@dataclass(frozen=True)
class _Taken:
    """What a node sets itself."""

    constants: dict[str, Json]
    wired: list[Path]

    def pins(self) -> set[str]:
        return {*self.constants, *(str(path[0]) for path in self.wired)}

    def open_keys(self, pin: str, offered: Mapping[str, Json]) -> dict[str, Json]:
        """Those of an object's keys that are left to the model."""
        if (pin,) in self.wired or not isinstance(constant := self.constants.get(pin, {}), dict):
            return {}
        taken = {*constant, *(str(path[1]) for path in self.wired if path[0] == pin)}
        return {key: schema for key, schema in offered.items() if key not in taken}


def describe(plan: Plan, graph: Graph, agent: str, registry: Registry, listed: dict[str, list[Json]]) -> list[Json]:
    """`{name, description, schema}`, with the `node` and `part` that a call fires, and any `remote` tool's name.

    `listed` has what servers said of their tools, by node. Raises KeyError for a block that is not installed."""
    tools = [
        _tool(name, agent, _described(part, registry), _schema(plan, part, _Taken({}, []), registry)) | {"part": name}
        for name, part in graph.nodes[agent].parts.items()
        if name != TURN
    ]
    remote: list[Json] = []
    for name in graph.nodes[agent].tools:
        node = graph.nodes[name]
        taken = _Taken(node.constants, [graph.wires[i].target for i in node.wires if _fills(graph, i)])
        if name in listed:
            remote += _remote(name, node, taken, listed[name])
        else:
            about = (node.calls and plan.graphs[node.calls].description) or _described(node, registry)
            tools.append(_tool(name, name, node.description or about, _schema(plan, node, taken, registry)))
    for tool in remote:
        names, stem = {other["name"] for other in tools}, re.sub(r"[^A-Za-z0-9_-]", "_", tool["name"])
        free = (
            name for n in range(1, len(names) + 2) if (name := f"{stem[:58]}_{n}" if n > 1 else stem[:64]) not in names
        )
        tools.append(tool | {"name": next(free)})
    return tools


def _fills(graph: Graph, index: int) -> bool:
    return graph.wires[index].lends is None and bool(graph.wires[index].target)


def _tool(name: str, node: str, description: str, schema: Json) -> dict[str, Json]:
    return {"name": name, "description": description, "schema": schema, "node": node}


def _described(node: Node, registry: Registry) -> str:
    return inspect.cleandoc(registry.blocks[node.block].__doc__ or "")


def _schema(plan: Plan, node: Node, taken: _Taken, registry: Registry) -> Json:
    if node.parameters is not None:
        return _of_parameters({parse(text): spec for text, spec in node.parameters.items()})
    spec = registry[node.block]
    offered = {
        pin: {key: part for key, part in schema.items() if key not in ("title", "format")}
        for pin, schema in spec.inputs["properties"].items()
        if pin not in taken.pins() and not schema.get(NOT_FOR_MODELS)
    }
    required = [pin for pin in spec.inputs.get("required", ()) if pin in offered]
    inner: dict[str, dict[str, Input]] = {}
    if spec.templates and "values" in spec.inputs["properties"]:
        sources = [text for pin in spec.templates if isinstance(text := node.constants.get(pin), str)]
        inner["values"] = {name: Input() for source in sources for name in sorted(names_needed(source))}
    if node.calls is not None:
        inner["inputs"] = {k: v for k, v in plan.graphs[node.calls].inputs.items() if k not in (spec.supplies or ())}
    for pin, keys in inner.items():
        offered.pop(pin, None)
        if left := taken.open_keys(pin, keys):
            offered[pin] = _of_parameters({(key,): value for key, value in left.items()})
            required += [pin] * bool(offered[pin]["required"])
    schema = _closed(offered, required)
    return schema | {"$defs": spec.inputs["$defs"]} if "'$ref'" in str(offered) else schema


def _of_parameters(parameters: Mapping[Path, Input]) -> Json:
    properties, required = {}, []
    for key in dict.fromkeys(str(path[0]) for path in parameters):
        if spec := parameters.get((key,)):
            properties[key] = of_input(spec.type) | ({"description": spec.description} if spec.description else {})
            properties[key] |= {} if spec.required else {"default": spec.default}
        else:
            properties[key] = _of_parameters({path[1:]: s for path, s in parameters.items() if path[0] == key})
        required += [key] * bool(spec.required if spec else properties[key]["required"])
    return _closed(properties, required)


def _closed(properties: dict[str, Json], required: list[str]) -> dict[str, Json]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _remote(name: str, node: Node, taken: _Taken, offered: list[Json]) -> Iterator[Json]:
    chosen = node.constants.get("tool")
    for tool in offered:
        if chosen in (None, tool["name"]):
            schema, description = (
                {"properties": {}} | tool["input_schema"] | {"type": "object"},
                tool["description"] or "",
            )
            if isinstance(schema["properties"], dict) and isinstance(schema.get("required", []), list):
                left = taken.open_keys("arguments", schema["properties"])
                required = [key for key in schema.get("required", ()) if key in left or key not in schema["properties"]]
                schema |= {"properties": left, "required": required}
            about = (node.description or description) if chosen else f"{node.description} {description}".strip()
            yield _tool(name if chosen else f"{name}_{tool['name']}", name, about, schema) | {"remote": tool["name"]}
