"""Compiles stored graphs into plans, with the stored graphs that they call linked in, and keeps the plans in use."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar
from uuid import UUID

from perdure.blocks.registry import Registry
from perdure.engine.scheduler import topologies
from perdure.errors import Invalid, Problem
from perdure.graph.compiler import STORED_GRAPH, Compiled, compile_graph
from perdure.graph.plan import ROOT, Graph, Node, Plan
from perdure.graph.reading import Document
from perdure.graph.topology import Topology
from perdure.store import blobs
from perdure.store.database import Database
from perdure.store.tables import GraphVersion
from perdure.workflows.payloads import adapter

MAX_LINKED_NODES = 5000

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass
class Program:
    ref: str
    plan: Plan
    budget: float | None = None

    @cached_property
    def graphs(self) -> dict[str, Topology]:
        return topologies(self.plan)

    @cached_property
    def outline(self) -> Plan:
        return self.plan.outline()


class _Recent(Generic[_Key, _Value]):
    def __init__(self) -> None:
        self._items: OrderedDict[_Key, _Value] = OrderedDict()

    def get(self, key: _Key) -> _Value | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def put(self, key: _Key, value: _Value) -> _Value:
        self._items[key] = value
        if len(self._items) > 100:
            self._items.popitem(last=False)
        return value


class Plans:
    def __init__(self, database: Database, registry: Registry) -> None:
        self._database, self._registry = database, registry
        self._by_ref: _Recent[tuple[UUID, str], Program] = _Recent()
        self._by_version: _Recent[tuple[UUID, str, int], Program] = _Recent()

    async def load(self, workspace: UUID, ref: str) -> Program:
        """The plan that a run started with, whatever has been saved or installed since."""
        if program := self._by_ref.get((workspace, ref)):
            return program
        async with self._database.transaction() as session:
            content = await blobs.get(session, workspace, ref)
        return self._by_ref.put((workspace, ref), Program(ref, adapter(Plan).validate_json(content or b"")))

    async def of_version(self, workspace: UUID, name: str, version: int) -> Program:
        if program := self._by_version.get((workspace, name, version)):
            return program
        compiled = await self._compile_stored(workspace, name, version, sensitive=False)
        return self._by_version.put((workspace, name, version), await self.of_compiled(workspace, compiled))

    async def of_compiled(self, workspace: UUID, compiled: Compiled) -> Program:
        return await self._stored(workspace, await self.link(workspace, compiled), compiled.graph.settings.budget)

    async def cautious(self, workspace: UUID, program: Program, fail_at_cap: bool, kept: float) -> Program:
        """The same, but every step that is sensitive or cannot be repeated waits for approval, undos included.
        It takes the terms of the budget that it shares."""

        def guarded(node: Node) -> Node:
            block = self._registry.blocks[node.block]
            risky = node.approval is None and block._is_risky()
            return replace(node, approval={} if risky else node.approval, undo=node.undo and guarded(node.undo))

        graphs = {
            key: replace(graph, wait_for_review=True, nodes={name: guarded(n) for name, n in graph.nodes.items()})
            for key, graph in program.plan.graphs.items()
        }
        return await self._stored(
            workspace,
            replace(program.plan, graphs=graphs, fail_at_cap=fail_at_cap or program.plan.fail_at_cap, kept_above=kept),
            program.budget,
        )

    async def _stored(self, workspace: UUID, plan: Plan, budget: float | None) -> Program:
        async with self._database.transaction() as session:
            ref = await blobs.put(session, workspace, adapter(Plan).dump_json(plan, exclude_defaults=True))
        return self._by_ref.put((workspace, ref), Program(ref, plan, budget))

    async def compile(self, document: Document, *, sensitive: bool = False) -> Compiled:
        return await asyncio.to_thread(compile_graph, document, self._registry, wait_for_sensitive=sensitive)

    async def link(self, workspace: UUID, compiled: Compiled) -> Plan:
        """A version can call only versions that were stored before it, so linking ends. Adds to the warnings."""
        graphs: dict[str, Graph] = {}
        queue, queued = [(ROOT, compiled)], set()
        while queue:
            root, part = queue.pop()
            sensitive = part.graph.settings.wait_for_sensitive
            keys = {name: f"{root}/{name}".strip("/") for name in part.plan.graphs}
            for graph in part.plan.graphs.values():
                for node in graph.actions():
                    if node.calls and (stored := STORED_GRAPH.fullmatch(node.calls)):
                        keys[node.calls] = key = node.calls + "!" * sensitive
                        if key not in queued:
                            queued.add(key)
                            callee = await self._compile_stored(
                                workspace, stored["name"], int(stored["version"]), sensitive
                            )
                            queue.append((key, callee))
                            compiled.warnings.extend(_unapplied(callee, node.calls))
            for name, graph in part.plan.graphs.items():
                graphs[keys[name]] = replace(graph, nodes={n: _relinked(node, keys) for n, node in graph.nodes.items()})
            if sum(len(graph.nodes) for graph in graphs.values()) > MAX_LINKED_NODES:
                raise Invalid(f"With the stored graphs that it calls, the graph has over {MAX_LINKED_NODES:,} nodes.")
        return replace(compiled.plan, graphs=graphs)

    async def _compile_stored(self, workspace: UUID, name: str, version: int, sensitive: bool) -> Compiled:
        async with self._database.transaction() as session:
            row = await session.get(GraphVersion, (workspace, name, version)) if name.isprintable() else None
        if row is None:
            message = f'There is no stored graph "{name}@{version}".'
            hint = "Save it first with `perdure graph save FILE`, which prints its version."
            raise Invalid(message, problems=[Problem("unknown-graph", "", message, hint)])
        return await self.compile(Document(row.document), sensitive=sensitive)


def _relinked(node: Node, keys: dict[str, str]) -> Node:
    return replace(node, calls=node.calls and keys[node.calls], undo=node.undo and _relinked(node.undo, keys))


def _unapplied(callee: Compiled, name: str) -> list[Problem]:
    hint = "They belong to a whole run: set them in this graph."
    settings = callee.graph.settings
    used = {
        "budget": settings.budget is not None,
        "timeout": settings.timeout,
        "on_budget": settings.on_budget != "wait",
    }
    used["reserve"] = any(node.reserve for node in callee.graph.nodes.values())
    return [
        Problem("callee-setting", "", f"The {key} of {name} does not apply when it is called.", hint, None, "warning")
        for key in used
        if used[key]
    ]
