"""What follows from a graph's shape: which wires are static, which cycles can start, which joins can slip."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeAlias

from perdure.graph.catalog import BlockSpec
from perdure.graph.explain import listed
from perdure.graph.paths import Path, show
from perdure.graph.plan import ERROR, INPUTS, Graph, Source, Wire
from perdure.graph.report import Report
from perdure.graph.topology import Topology
from perdure.graph.wiring import Origin

_Streams: TypeAlias = dict[str, frozenset[tuple[str, str]]]
"""For each stream that reaches a place, the (node, pin) pairs on the way that may have dropped some of its items."""


class Flow:
    def __init__(self, graph: Graph, specs: Mapping[str, BlockSpec], origins: Sequence[Origin]) -> None:
        self._graph, self._specs, self._origins = graph, specs, origins
        self._topology = Topology(graph)
        self.fires_once = {INPUTS}
        for name in self._topology.order:
            node = graph.nodes[name]
            if not node.tool and all(self._once(graph.wires[index]) for index in node.wires):
                self.fires_once.add(name)
        self.wires = tuple(
            replace(wire, static=self._once(wire) if origin.static is None else origin.static)
            for wire, origin in zip(graph.wires, origins, strict=True)
        )

    def check(self, at: Path, report: Report) -> None:
        self._check_closing(report)
        self._check_cycles(at, report)
        self._check_joins(at, report)

    def _once(self, wire: Wire) -> bool:
        """Whether a wire can deliver at most once."""
        if wire.collect:
            return True
        return len(wire.sources) == 1 and wire.sources[0].node in self.fires_once and not self._streams(wire.sources[0])

    def _streams(self, source: Source) -> bool:
        return source.node in self._specs and source.pin in self._specs[source.node].streams

    def _check_closing(self, report: Report) -> None:
        for index in self._topology.closing:
            wire = self.wires[index]
            if wire.node and self._topology.upstream[index] & self._topology.bit[wire.node]:
                option = "collect" if wire.collect else "optional"
                report.add(
                    self._origins[index].path,
                    "wire-on-cycle",
                    f'This {option} wire lies on a cycle, so it would wait for "{wire.node}" itself.',
                    f"Remove {option}. To give a loop its first value, merge sources: [inputs.start, node.pin].",
                )

    def _check_cycles(self, at: Path, report: Report) -> None:
        topology, able = self._topology, {INPUTS}
        queue = list(reversed(topology.order))
        while queue:
            name = queue.pop()
            wires = [self.wires[index] for index in self._graph.nodes[name].wires]
            fed = all(wire.optional or wire.collect or any(s.node in able for s in wire.sources) for wire in wires)
            if name not in able and (not able.isdisjoint(callers) if (callers := topology.callers[name]) else fed):
                able.add(name)
                queue += self._graph.nodes[name].tools
                queue += [target for index in topology.outgoing[name] if (target := self.wires[index].node)]
        stuck = [name for name in self._graph.nodes if name not in able and topology.on_cycle(name)]
        cycles: dict[int, list[str]] = {}
        for name in stuck:
            cycles.setdefault(topology.above[name], []).append(name)
        for names in cycles.values():
            report.add(
                (*at, "nodes", names[0]),
                "dead-cycle",
                f"The cycle through {listed(names)} can never start: each waits for a value from the cycle.",
                "Give one of its wires a first value by merging sources: [inputs.start, node.pin].",
            )

    def _check_joins(self, at: Path, report: Report) -> None:
        reaching: dict[str, _Streams] = {}
        for name in self._topology.order:
            numbers = [index for index in self._graph.nodes[name].wires if not self.wires[index].static]
            carried = {index: self._carried(self.wires[index], reaching) for index in numbers}
            reaching[name] = {}
            for streams in carried.values():
                for stream, gaps in streams.items():
                    reaching[name][stream] = reaching[name].get(stream, frozenset()) | gaps
            for one, other in combinations(numbers[:50], 2):
                shared = [s for s in carried[one] if carried[other].get(s, carried[one][s]) != carried[one][s]]
                if shared:
                    gap = min(carried[one][shared[0]] ^ carried[other][shared[0]])[0]
                    first, second = (show(self.wires[index].target) or "after" for index in (one, other))
                    report.add(
                        (*at, "nodes", name),
                        "unaligned-join",
                        f'"{first}" and "{second}" both come from the stream of "{shared[0]}", but only one can lose '
                        f'items at "{gap}", and the rest would then pair up wrongly.',
                        "Move the work on one item into a sub-graph, and run it with flow.each.",
                    )
                    break

    def _carried(self, wire: Wire, reaching: Mapping[str, _Streams]) -> _Streams:
        merged: _Streams = {}
        for source in () if wire.collect else wire.sources:
            streams = {source.node: frozenset()} if self._streams(source) else reaching.get(source.node, {})
            gaps: set[tuple[str, str]] = set()
            if source.node in self._specs and source.pin in self._specs[source.node].branches:
                gaps.add((source.node, str(source.pin)))
            if source.node in self._topology.handled and not self._streams(source):
                gaps.add((source.node, ERROR if source.pin == ERROR else ""))
            if wire.skip and source.path:
                gaps.add((source.node, show((str(source.pin), *source.path))))
            for stream, earlier in streams.items():
                # Merging the arms of a branch makes its stream whole again.
                merged[stream] = (earlier | gaps) & merged.get(stream, earlier | gaps)
        return merged
