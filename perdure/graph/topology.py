"""Who is upstream of whom in one graph. Sets of nodes are bit masks, since the engine asks after every step."""

from perdure.graph.plan import ERROR, INPUTS, Graph, Wire


class Topology:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.bit = {name: 1 << index for index, name in enumerate(graph.nodes)} | {INPUTS: 0}
        self.outgoing: dict[str, list[int]] = {name: [] for name in self.bit}
        for index, wire in enumerate(graph.wires):
            for name in dict.fromkeys(source.node for source in wire.sources):
                self.outgoing[name].append(index)
        self.handled = {source.node for wire in graph.wires for source in wire.sources if source.pin == ERROR}
        self.streaming = sum(self.bit[name] for name, node in graph.nodes.items() if node.streams)
        self.reserving = [name for name, node in graph.nodes.items() if node.reserve]
        self.callers: dict[str, list[str]] = {name: [] for name in graph.nodes}
        for name, node in graph.nodes.items():
            for tool in node.tools:
                self.callers[tool].append(name)
        self.order = self._upstream_first()
        self.above = self._ancestors()
        self.upstream = [self._behind(wire, self.above) for wire in graph.wires]
        # A wire that lies behind another has fewer nodes upstream, so this is the order in which they close.
        self.closing = sorted(
            (
                index
                for index, wire in enumerate(graph.wires)
                if wire.node and wire.sources and (wire.optional or wire.collect)
            ),
            key=lambda index: self.upstream[index].bit_count(),
        )
        merges = {index for index, wire in enumerate(graph.wires) if len({source.node for source in wire.sources}) > 1}
        merging = sum(
            self.bit[name]
            for name, node in graph.nodes.items()
            if not merges.isdisjoint(node.wires) or self.callers[name][1:]
        )
        self.merged = {
            i for i, wire in enumerate(graph.wires) if wire.collect and (i in merges or self.upstream[i] & merging)
        }
        """The collect wires whose order depends on timing."""

    def on_cycle(self, name: str) -> bool:
        return bool(self.above[name] & self.bit[name])

    def names(self, mask: int) -> list[str]:
        return [name for name in self.graph.nodes if self.bit[name] & mask]

    def _behind(self, wire: Wire, above: dict[str, int]) -> int:
        mask = 0
        for source in wire.sources:
            mask |= self.bit[source.node] | above[source.node]
        return mask

    def _upstream_first(self) -> list[str]:
        """Each node after those that feed it, as far as cycles allow."""
        order: list[str] = []
        seen = {INPUTS}
        stack = [(name, False) for name in reversed(self.graph.nodes)]
        while stack:
            name, fed = stack.pop()
            if fed:
                order.append(name)
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                wires = self.graph.nodes[name].wires
                stack += [(source.node, False) for index in wires for source in self.graph.wires[index].sources]
                stack += [(caller, False) for caller in self.callers[name]]
        return order

    def _ancestors(self) -> dict[str, int]:
        above = dict.fromkeys(self.bit, 0)
        changed = True
        while changed:
            changed = False
            for name in self.order:
                mask = 0
                for index in self.graph.nodes[name].wires:
                    mask |= self._behind(self.graph.wires[index], above)
                for caller in self.callers[name]:
                    mask |= self.bit[caller] | above[caller]
                changed |= mask != above[name]
                above[name] = mask
        return above
