"""What a step of a dry run gives in place of its block's result: a pinned sample, a model's imitation, or a value made
up from the block's schema, with the parts that the graph's wires read."""

import inspect
from contextlib import suppress

from pydantic_core import to_json

from perdure.activities.frame import Frame, RunView
from perdure.blocks.context import Context
from perdure.blocks.runner import Attempt, Yields
from perdure.blocks.templates import parts_read
from perdure.graph import samples, schemas
from perdure.graph.paths import Path, PathError, overlay, select
from perdure.graph.plan import ERROR, INPUTS, Graph, Wire
from perdure.graph.tools import LIST, TURN
from perdure.graph.values import Json

_MOST_SHOWN = 20_000
_MOST_DEPTH = 4
_PASSED_ON: dict[Path, str] = {
    ("flow.iterate", "items"): "item",
    ("flow.value", "value"): "value",
    ("flow.sleep", "value"): "value",
    ("flow.if", "value"): "then",
    ("human.approve", "data"): "approved",
}
_PROMPT = """\
A program is being tried out, and you stand in for one of its steps. Make up plausible outputs for it.

The step: {block}. {description}
Its inputs: {inputs}"""


def pinned(frame: Frame) -> Yields | None:
    return None if frame.node.sample is None else frame.as_yields(frame.node.sample)


def sampled(frame: Frame, attempt: Attempt) -> Yields:
    if frame.job.part in (TURN, LIST):
        return [("text", samples.TEXT), ("calls", [])] if frame.job.part == TURN else [("tools", [])]
    shape = _shape(frame, attempt)
    return _with_wired_parts(frame, {pin: samples.of(schema, shape) for pin, schema in shape["properties"].items()})


async def imitation(frame: Frame, attempt: Attempt) -> Attempt | None:
    """The attempt that asks the imitating model, if the run has one. That model plays an agent's part itself."""
    model = frame.run.dry and frame.run.dry["imitate"]
    if not model or frame.node.sample is not None or frame.job.part == LIST:
        return None
    if frame.job.part == TURN:
        return await frame.attempt({"model": model, "fallback": []})
    prompt = _PROMPT.format(
        block=frame.node.block,
        description=frame.node.description or inspect.cleandoc(attempt.block.__doc__ or ""),
        inputs=to_json(frame.inputs).decode()[:_MOST_SHOWN],
    )
    shape, node = _shape(frame, attempt), frame.job.node
    reads = [(pin, *path) for pin in shape["properties"] for path, _ in _reads(frame.graph, node, pin) if path]
    if wanted := [".".join(map(str, path)) for path in reads]:
        prompt += f"\nThe outputs must have: {', '.join(wanted)}"
    inputs = {"model": model, "prompt": prompt, "schema": shape}
    return Attempt(frame.run.registry.blocks["ai.extract"], inputs, Context(frame.run.world, frame.key))


def imitated(frame: Frame, yields: Yields) -> Yields:
    return yields if frame.job.part == TURN else _with_wired_parts(frame, dict(yields)["data"])


def _shape(frame: Frame, attempt: Attempt) -> Json:
    """The schema of one value for each pin. Of the branches, the first that is wired is taken."""
    spec = frame.run.registry[frame.node.block]
    branches = [pin for pin in spec.outputs["properties"] if pin in spec.branches]
    taken = next((pin for pin in branches if frame.is_wired(pin)), branches[0] if branches else None)
    known = attempt.shapes()
    pins = {
        pin: known.get(pin) or {key: part for key, part in schema.items() if not key.startswith("x-")}
        for pin, schema in spec.outputs["properties"].items()
        if pin != ERROR and (pin not in branches or pin == taken)
    }
    definitions = spec.outputs.get("$defs", {}) | {k: v for s in known.values() for k, v in s.get("$defs", {}).items()}
    shape = {"type": "object", "properties": pins, "required": [*pins], "additionalProperties": False}
    return shape | ({"$defs": definitions} if definitions else {})


def _reads(graph: Graph, node: str, pin: str) -> list[tuple[Path, Wire]]:
    """The deepest first."""
    found = [(s.path, wire) for wire in graph.wires for s in wire.sources if (s.node, s.pin) == (node, pin)]
    return sorted(found, key=lambda read: -len(read[0]))


def _with_wired_parts(frame: Frame, outputs: dict[str, Json]) -> Yields:
    if frame.job.undo or frame.job.part:
        return list(outputs.items())
    return [(pin, _filled(frame.run, frame.graph, frame.job.node, pin, value, 0)) for pin, value in outputs.items()]


def _filled(run: RunView, graph: Graph, node: str, pin: str, value: Json, depth: int) -> Json:
    """The value, with every part that a wire reads from this pin."""
    for path, wire in _reads(graph, node, pin) if depth < _MOST_DEPTH else ():
        value = _given(value, path, _taken_by(run, graph, wire, depth + 1))
    return value


def _given(value: Json, path: Path, part: Json) -> Json:
    """The value with this part, unless it has a better one."""
    with suppress(PathError):
        if (found := select(value, path)) is not None and not (found == samples.TEXT and isinstance(part, str)):
            return value
    with suppress(PathError):
        return overlay(value, path, part)
    return value


def _read_by_callers(run: RunView, graph: Graph, wire: Wire, depth: int) -> Json:
    """What is wanted of a sub-graph's output."""
    value = None
    outputs = [name for name, index in graph.outputs.items() if graph.wires[index] is wire and not wire.collect]
    for outer in run.program.plan.graphs.values():
        for name in (
            n for n, node in outer.nodes.items() if node.calls and run.program.plan.graphs[node.calls] is graph
        ):
            for pin, skip in (("outputs", 0), ("results", 1)):
                for path, onward in _reads(outer, name, pin) if depth < _MOST_DEPTH else ():
                    if path[skip:] and path[skip] in outputs:
                        value = _given(value, path[skip + 1 :], _taken_by(run, outer, onward, depth + 1))
    return samples.TEXT if value is None else value


def _taken_by(run: RunView, graph: Graph, wire: Wire, depth: int) -> Json:
    """What the far end of a wire can use, following blocks that only pass it on."""
    name, target = wire.node or "", wire.target
    if not name and not target:
        return _read_by_callers(run, graph, wire, depth)
    if (node := graph.nodes.get(name)) is None or not target or wire.collect or node.block not in run.registry:
        return samples.TEXT
    if node.calls is not None and (target == ("items",) or len(target) == 2):
        callee, pin = run.program.plan.graphs[node.calls], "item" if target == ("items",) else str(target[-1])
        declared = schemas.of_input(callee.inputs[pin].type) if pin in callee.inputs else {}
        value = _filled(run, callee, INPUTS, pin, samples.of(declared, {}), depth)
        return [value] if target == ("items",) else value
    if onward := _PASSED_ON.get((node.block, *target)):
        value = _filled(run, graph, name, onward, None, depth)
        return [value] if node.block == "flow.iterate" else value
    if node.block == "flow.if" and target in (("left",), ("right",)):  # So that the two can be compared.
        return node.constants.get("right" if target == ("left",) else "left", 1)
    spec = run.registry[node.block]
    value = samples.of(next(iter(schemas.arms_at(spec.inputs, target)), {}), spec.inputs)
    for source in (node.constants.get(pin) for pin in spec.templates if target[0] == "values" and len(target) == 2):
        for path in parts_read(source, str(target[1])) if isinstance(source, str) else ():
            value = _given(value, path, samples.TEXT)
    return samples.TEXT if value is None else value
