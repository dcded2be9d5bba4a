"""Checks agents' tools, and hands each tool's wires to the agents that call it.

A tool fires whenever a model says so, and cannot wait for values then. So its agent takes them when it fires, through
copies of the tool's wires, and lends them to every call.
"""

import re
from collections.abc import Set
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from perdure.graph import model, plan
from perdure.graph.catalog import BlockSpec, Catalog
from perdure.graph.explain import suggest
from perdure.graph.paths import Path, PathError, overlap, parse, select, show
from perdure.graph.report import Report
from perdure.graph.values import shown
from perdure.graph.wiring import Wiring

TURN, LIST = "turn", "list"
"""The parts that ask the model, and that ask a server which tools it has."""
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_tools(node: model.Node, spec: BlockSpec | None, body: model.Body, at: Path, report: Report) -> None:
    if node.tools and spec and not spec.parts:
        report.add((*at, "tools"), "invalid-value", f"{spec.id} cannot call tools.", 'Remove "tools".')
    for index, tool in enumerate(node.tools):
        here = (*at, "tools", index)
        if tool not in body.nodes:
            report.add(
                here, "unknown-node", f"There is no node {shown(tool)}.", suggest(tool, body.nodes, "The nodes are")
            )
        elif not TOOL_NAME.fullmatch(tool) or (spec and tool in spec.parts.keys() - {TURN}):
            hint = 'Rename the node: use up to 64 ASCII letters, digits, "_" and "-", and no name of a built-in tool.'
            report.add(here, "invalid-name", f"{shown(tool)} cannot be a tool's name.", hint)


def parameter_paths(node: model.Node, spec: BlockSpec, wired: Set[Path], at: Path, report: Report) -> set[Path]:
    """The places that a node's `parameters` leave to the model."""
    paths: set[Path] = set()
    for text in node.parameters or ():
        here, pins = (*at, "parameters", text), spec.inputs["properties"]
        try:
            path = parse(text)
        except PathError as error:
            report.add(here, "invalid-path", str(error), "Write an input, or a key within one: body.amount.")
            continue
        if path[0] not in pins:
            hint = suggest(path[0], pins, "Its inputs are")
            report.add(here, "unknown-pin", f"{spec.id} has no input {shown(path[0])}.", hint)
        elif any(isinstance(part, int) for part in path):
            report.add(here, "invalid-path", "A parameter cannot be an item of a list.", "Offer the whole list.")
        elif any(overlap(path, other) for other in (*wired, *paths)) or _is_constant(node, path):
            message = f"{show(path)} is set already, and a model can never override that."
            report.add(here, "duplicate-key", message, "Remove one of the two.")
        paths.add(path)
    return paths


def _is_constant(node: model.Node, path: Path) -> bool:
    for length in range(1, len(path) + 1):
        try:
            if not isinstance(select(node.with_, path[:length]), dict):
                return True
        except PathError:
            return False
    return True


def parts_of(node: plan.Node, spec: BlockSpec, catalog: Catalog, wires: list[plan.Wire]) -> dict[str, plan.Node]:
    """The steps that are run on a node's behalf."""
    own = plan.Node("", plan.Lane.ACTIVITY, retry=node.retry, timeout=node.timeout)
    parts = {
        name: replace(
            own,
            block=block,
            credential=node.credential if name == TURN else None,
            approval={} if catalog[block].sensitive else None,
        )
        for name, block in spec.parts.items()
    }
    if (
        node.tool
        and spec.lists_with
        and node.parameters is None
        and not any(wire.target == ("tool",) for wire in wires)
    ):
        pins = catalog[spec.lists_with].inputs["properties"]
        constants = {pin: value for pin, value in node.constants.items() if pin in pins}
        parts[LIST] = replace(
            own, block=spec.lists_with, wires=node.wires, credential=node.credential, constants=constants
        )
    return parts


def lend_wires(nodes: dict[str, plan.Node], wiring: Wiring, at: Path, report: Report) -> None:
    try:
        order = list(TopologicalSorter({name: node.tools for name, node in nodes.items()}).static_order())
    except CycleError as error:
        first = error.args[1][0]
        hint = "For an agent that calls its like, put that one in a sub-graph."
        report.add((*at, "nodes", first, "tools"), "dead-cycle", f'"{first}" is among its own tools.', hint)
        nodes.update({name: replace(node, tools=()) for name, node in nodes.items()})
        return
    for name in order:
        lent = [index for tool in nodes[name].tools for index in nodes[tool].wires]
        first = len(wiring.wires)
        wiring.wires += [replace(wiring.wires[index], node=name, lends=index) for index in lent]
        wiring.origins += [wiring.origins[index] for index in lent]
        nodes[name] = replace(nodes[name], wires=(*nodes[name].wires, *range(first, len(wiring.wires))))
    for index in (index for node in nodes.values() if node.tool for index in node.wires):
        wiring.wires[index] = replace(wiring.wires[index], sources=())
