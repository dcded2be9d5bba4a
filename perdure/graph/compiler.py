"""Checks a document and compiles it to a plan. There is a plan only if there is no error."""

import json
import re
from collections.abc import Set
from dataclasses import dataclass, replace

from perdure.errors import Invalid, Problem
from perdure.graph import model, plan, tools
from perdure.graph.catalog import BlockSpec, Catalog
from perdure.graph.durations import seconds
from perdure.graph.explain import suggest
from perdure.graph.flow import Flow
from perdure.graph.inputs import fits
from perdure.graph.paths import Path
from perdure.graph.reading import Document
from perdure.graph.report import Report
from perdure.graph.shape import shaped
from perdure.graph.values import shown, spoken
from perdure.graph.wiring import Wiring

MAX_WIRES = 6000
STORED_GRAPH = re.compile(r"(?P<name>[^@]+)@(?P<version>[1-9][0-9]{0,8})")

_BRACES = re.compile(r"\{\{ ?[\w.]{1,60} ?\}\}")
_NODE_NAME = re.compile(r"[\w-]+")


@dataclass(frozen=True)
class Compiled:
    graph: model.Graph
    plan: plan.Plan
    warnings: list[Problem]


def compile_graph(document: Document, catalog: Catalog, *, wait_for_sensitive: bool = False) -> Compiled:
    """Raises Invalid with every problem of the document. A calling graph passes on its `wait_for_sensitive`."""
    report = Report(document)
    if graph := shaped(document.data, report):
        graph.settings.wait_for_sensitive |= wait_for_sensitive
        compiled = _Compiler(graph, catalog, report).compile()
        if not report.failed:
            return Compiled(graph, compiled, report.problems)
    count = len(report.problems)
    raise Invalid(f"The graph has {count} problem{'s' * (count != 1)}.", problems=report.problems)


class _Compiler:
    def __init__(self, graph: model.Graph, catalog: Catalog, report: Report) -> None:
        self._graph, self._catalog, self._report = graph, catalog, report
        self._wires = 0

    def compile(self) -> plan.Plan:
        graph = self._graph
        if graph.triggers:
            message = "Triggers are stored with the graph, but this version of Perdure does not fire them."
            self._report.add(("triggers",), "triggers-inactive", message, "Start runs with `perdure run` or the API.")
        graphs = {plan.ROOT: self._body(graph, ())}
        for name, body in graph.graphs.items():
            self._check_name(name, ("graphs", name))
            graphs[name] = self._body(body, ("graphs", name))
        timeout = graph.settings.timeout
        return plan.Plan(graph.name, graphs, seconds(timeout) if timeout else None, graph.settings.on_budget == "fail")

    def _check_name(self, name: str, at: Path) -> None:
        if name == plan.INPUTS:
            self._report.add(at, "invalid-name", '"inputs" stands for the inputs of the graph.', "Choose another name.")
        elif not _NODE_NAME.fullmatch(name) or len(name.encode()) > 100:
            hint = 'Use letters, digits, "_" and "-", up to 100 bytes.'
            self._report.add(at, "invalid-name", f"{shown(name)} cannot be a name.", hint)

    def _body(self, body: model.Body, at: Path) -> plan.Graph:
        wiring, settings = Wiring(body, at, self._catalog, self._report, self._graph.graphs), self._graph.settings
        called = {tool for node in body.nodes.values() for tool in node.tools}
        nodes = {}
        for name, node in body.nodes.items():
            here = (*at, "nodes", name)
            self._check_name(name, here)
            tools.check_tools(node, self._catalog.get(node.block), body, here, self._report)
            if node.reserve and at:
                hint = "Put it on the node that runs this sub-graph."
                self._report.add((*here, "reserve"), "invalid-value", "A sub-graph's node can have no reserve.", hint)
            compiled = self._node(name, node, here, wiring, tool=name in called)
            nodes[name] = replace(
                compiled, tools=tuple(dict.fromkeys(t for t in node.tools if t in body.nodes and compiled.parts))
            )
        tools.lend_wires(nodes, wiring, at, self._report)
        outputs = {name: wiring.output(name, wire) for name, wire in body.outputs.items()}
        graph = plan.Graph(
            nodes=nodes,
            wires=tuple(wiring.wires),
            outputs=outputs,
            inputs={name: self._input(spec, (*at, "inputs", name)) for name, spec in body.inputs.items()},
            max_steps=settings.max_steps,
            keep_going=settings.on_error == "continue",
            wait_for_review=settings.wait_for_review,
            description=body.description,
        )
        self._wires += sum(len(wire.sources) for wire in graph.wires)
        if self._wires > MAX_WIRES:
            message = f"The graph has more than {MAX_WIRES:,} wires."
            self._report.add((*at, "nodes"), "too-large", message, "Wire whole objects instead of their parts.")
            return graph
        if plan.INPUTS in nodes:
            return graph
        specs = {name: spec for name, node in nodes.items() if (spec := self._catalog.get(node.block))}
        flow = Flow(graph, specs, wiring.origins)
        flow.check(at, self._report)
        nodes = {name: replace(node, once=name in flow.fires_once) for name, node in nodes.items()}
        return replace(graph, nodes=nodes, wires=flow.wires)

    def _input(self, spec: model.Input, at: Path) -> plan.Input:
        default_type = "string" if spec.type == "file" else spec.type
        if spec.default is not None and not fits(spec.default, default_type):
            hint = "Give a path beside the graph file." if spec.type == "file" else f"Give {spoken(spec.type)}."
            message = f"The default {shown(spec.default)} is not of type {spec.type}."
            self._report.add((*at, "default"), "invalid-value", message, hint)
        return plan.Input(spec.type, spec.required, spec.default, spec.description)

    def _node(self, name: str, node: model.Node, at: Path, wiring: Wiring, *, tool: bool) -> plan.Node:
        compiled = self._action(name, node, at, wiring, tool=node if tool else None)
        approval, spec = node.approval, self._catalog.get(node.block)
        if approval is None and spec and spec.sensitive and self._graph.settings.wait_for_sensitive:
            approval = model.Approval()
        undo = self._action(name, node.undo, (*at, "undo"), wiring, undo=True) if node.undo else None
        if node.parameters is not None and not tool:
            hint = 'List the node under an agent\'s "tools", or remove them.'
            self._report.add((*at, "parameters"), "invalid-value", "Only a tool has parameters.", hint)
        parameters = {key: self._input(v, (*at, "parameters", key)) for key, v in (node.parameters or {}).items()}
        compiled = replace(
            compiled,
            wires=(*compiled.wires, *wiring.after(name, node, at)),
            tool=tool,
            concurrency=node.concurrency,
            approval=approval.model_dump(exclude_defaults=True) if approval else None,
            undo=undo,
            reserve=node.reserve,
            description=node.description,
            parameters=None if node.parameters is None else parameters,
            sample=node.sample,
        )
        if spec is None:
            return compiled
        for finding in spec.check_sample(node.sample or {}):
            self._report.add((*at, "sample", *finding.path), finding.code, finding.message, finding.hint)
        return replace(
            compiled, parts=tools.parts_of(compiled, spec, self._catalog, [wiring.wires[i] for i in compiled.wires])
        )

    def _action(
        self,
        name: str,
        action: model.Action,
        at: Path,
        wiring: Wiring,
        *,
        tool: model.Node | None = None,
        undo: bool = False,
    ) -> plan.Node:
        wires, wired = wiring.into(name, action, at, undo=undo)
        if not (spec := self._catalog.get(action.block)) or spec.internal:
            if not {at, (*at, "block")} & self._report.damaged and not self._report.full:
                hint = suggest(
                    action.block, sorted(set(self._catalog) - {action.block}), "`perdure blocks` lists them:"
                )
                self._report.add((*at, "block"), "unknown-block", f"There is no block {shown(action.block)}.", hint)
            return plan.Node(action.block, wires=tuple(wires))
        if tool:
            wired |= tools.parameter_paths(tool, spec, wired, at, self._report)
        if undo and spec.parts:
            self._report.add((*at, "block"), "invalid-undo", "An agent cannot be an undo.", "Run it in a sub-graph.")
        open_ended = tool is not None and tool.parameters is None
        complete = not open_ended and not any(
            part[: len(at)] == at and "retry" not in part for part in self._report.damaged
        )
        self._check_inputs(spec, action, wired, at, complete, open_ended)
        retry, delay = action.retry, seconds(action.retry.delay)
        return plan.Node(
            block=spec.id,
            lane=spec.lane,
            wires=tuple(wires),
            streams=bool(spec.streams),
            retry=plan.Retry(
                retry.attempts, delay, retry.backoff, max(delay, seconds(retry.max_delay) if retry.max_delay else 60)
            ),
            timeout=seconds(action.timeout) if action.timeout else plan.Node.timeout,
            credential=action.credential,
            calls=None if spec.supplies is None else self._callee(spec.supplies, action, wired, at, open_ended),
            constants=action.with_,
        )

    def _check_inputs(
        self, spec: BlockSpec, action: model.Action, wired: Set[Path], at: Path, complete: bool, open_ended: bool
    ) -> None:
        """The model fills in whatever an `open_ended` node leaves unset."""
        add, pins = self._report.add, spec.inputs["properties"]
        for pin in sorted(action.with_.keys() - pins.keys()):
            hint = suggest(pin, pins, "Its inputs are")
            add((*at, "with", pin), "unknown-pin", f"{spec.id} has no input {shown(pin)}.", hint)
        if action.credential and not spec.takes_credential:
            add((*at, "credential"), "invalid-value", f"{spec.id} uses no credential.", 'Remove "credential".')
        constants = {pin: value for pin, value in action.with_.items() if pin in pins}
        for finding in spec.check(constants, {*wired, ("values",)} if open_ended else wired):
            add((*at, "with", *finding.path), finding.code, finding.message, finding.hint)
        for pin in spec.inputs.get("required", ()) if complete else ():
            if pin not in constants and not any(path[0] == pin for path in wired):
                hint = f'Set "{pin}" under "with", or wire it under "from".'
                add(at, "missing-input", f'{spec.id} needs the input "{pin}".', hint)
        for pin in sorted(constants.keys() - spec.templates) if spec.sensitive or spec.asks else ():
            if braces := _BRACES.search(json.dumps(constants[pin])):
                message = f'"{pin}" is not a template, so {braces[0]} is used as it is written.'
                add(
                    (*at, "with", pin),
                    "not-a-template",
                    message,
                    "Wire the value in, or build the text with text.template.",
                )
        for pin in sorted(spec.templates):
            if (pin,) in wired and any(path[0] == "values" for path in [*wired, *zip(constants)]):
                message = f'"{pin}" is wired, so it is used as it is and "values" is ignored.'
                add((*at, "from", pin), "wired-template", message, 'Only text written under "with" is a template.')

    def _callee(
        self, supplied: Set[str], action: model.Action, wired: Set[Path], at: Path, open_ended: bool
    ) -> str | None:
        """The sub-graph that a node runs, checked against the inputs that the node gives it."""
        add, name = self._report.add, action.with_.get("graph")
        if ("graph",) in wired:
            add((*at, "from", "graph"), "invalid-value", '"graph" cannot be wired.', 'Name it under "with".')
        if not isinstance(name, str) or STORED_GRAPH.fullmatch(name):
            return name if isinstance(name, str) else None
        if name not in self._graph.graphs:
            hint = suggest(name, self._graph.graphs, 'Name a stored graph as name@version, or one under "graphs":')
            add((*at, "with", "graph"), "unknown-graph", f"There is no sub-graph {shown(name)}.", hint)
            return None
        declared, constants = self._graph.graphs[name].inputs, action.with_.get("inputs")
        given = dict.fromkeys(constants if isinstance(constants, dict) else (), "with")
        given |= {str(path[1]): "from" for path in sorted(wired, key=str) if path[0] == "inputs" and len(path) > 1}
        for key in sorted(given.keys() - declared.keys()):
            hint = suggest(key, declared, "Its inputs are")
            add((*at, given[key]), "unknown-input", f'The sub-graph "{name}" has no input {shown(key)}.', hint)
        for key, spec in declared.items() if ("inputs",) not in wired and not open_ended else ():
            if spec.required and key not in given and key not in supplied:
                hint = f'Set inputs.{key} under "with", or wire it under "from".'
                add(at, "missing-input", f'The sub-graph "{name}" needs the input {shown(key)}.', hint)
        return name
