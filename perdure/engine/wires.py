"""The rules of wires within one scope: when a node can fire, what it takes, and when a wire closes."""

from collections.abc import Iterable, Iterator

from perdure.engine.parcels import ByWire, Parcels, count, take, take_last
from perdure.engine.state import Note, Scope
from perdure.graph.paths import show
from perdure.graph.topology import Topology


class Wires:
    def __init__(self, scope: Scope, topology: Topology) -> None:
        self.scope, self.topology, self.graph = scope, topology, topology.graph
        self.able = 0
        """The nodes that can fire now."""
        self._unclosed = [index for index in topology.closing if index not in scope.closed]
        self._outputs = {index for index in self.graph.outputs.values() if not self.graph.wires[index].collect}

    def review(self, names: Iterable[str]) -> list[str]:
        """Works out anew whether these nodes can fire, and gives those that can."""
        able = []
        for name in names:
            self.able &= ~self.topology.bit[name]
            if self._can_fire(name):
                self.able |= self.topology.bit[name]
                able.append(name)
        return able

    def deliver(self, sent: ByWire) -> list[str]:
        """Queues values, and gives the nodes that can fire among those that got one."""
        reached: dict[str, None] = {}
        for index, parcels in sent.items():
            if not parcels:
                continue
            if index in self._outputs:
                self.scope.queues[index] = [take_last(parcels[-1:])]
            else:
                self.scope.queues.setdefault(index, []).extend(parcels)
            if name := self.graph.wires[index].node:
                reached[name] = None
        return self.review(reached)

    def take(self, name: str) -> ByWire:
        """One value from each wire of a node that can fire. An optional wire that has none is left out."""
        node, scope = self.graph.nodes[name], self.scope
        args: ByWire = {}
        for index in node.wires:
            wire = self.graph.wires[index]
            if not self._has_new(index):
                if index in scope.last:
                    args[index] = list(scope.last[index])
                continue
            if wire.collect:
                args[index], scope.closed[index] = scope.queues.pop(index, []), False
            else:
                args[index] = take(scope.queues[index], 1)
                if not scope.queues[index]:
                    del scope.queues[index]
            if wire.static and not node.once:
                scope.last[index] = list(args[index])
        return args | self._for_undo(name)

    def lent(self, tool: str, taken: ByWire) -> ByWire:
        """A call's arguments, out of those that its agent took."""
        wires, own = self.graph.wires, self.graph.nodes[tool].wires
        return {i: list(taken[copy]) for copy in taken for i in own if wires[copy].lends == i} | self._for_undo(tool)

    def _for_undo(self, name: str) -> ByWire:
        """The graph's inputs that an undo reads stay queued for every firing."""
        undo, queues = self.graph.nodes[name].undo, self.scope.queues
        return {index: list(queues[index]) for index in (undo.wires if undo else ()) if index in queues}

    def close(self) -> list[str]:
        """Closes the wires that nothing can reach any more, and gives the nodes that can fire as a result."""
        if not self._unclosed:
            return []
        topology, scope = self.topology, self.scope
        busy = sum(topology.bit[name] for name in scope.open)
        able: list[str] = []
        for index in self._unclosed:
            if topology.upstream[index] & (busy | self.able):
                continue
            wire = self.graph.wires[index]
            scope.closed[index] = wire.collect and (index in scope.queues or not self._dead(index))
            able += self.review([wire.node] if wire.node else [])
        self._unclosed = [index for index in self._unclosed if index not in scope.closed]
        return able

    def reserving(self) -> list[str]:
        topology = self.topology
        live = self.able | sum(topology.bit[name] for name in self.scope.open) if topology.reserving else 0
        return [name for name in topology.reserving if live & (topology.bit[name] | topology.above[name])]

    def outputs(self) -> dict[str, Parcels]:
        queues, wires = self.scope.queues, self.graph.wires
        return {name: queues.get(i, []) for name, i in self.graph.outputs.items() if i in queues or wires[i].collect}

    def skipped(self) -> list[str]:
        return [name for name in self.graph.nodes if name not in self.scope.fired]

    def leftovers(self) -> Iterator[Note]:
        for index, parcels in sorted(self.scope.queues.items()):
            wire = self.graph.wires[index]
            if wire.node in self.scope.fired:
                left = count(parcels)
                message = (
                    f'{left} value{"s" * (left != 1)} on "{show(wire.target) or "after"}" found no partner on the '
                    f'other wires of "{wire.node}".'
                )
                yield Note("leftover-values", message, wire.node)

    def _can_fire(self, name: str) -> bool:
        node, scope = self.graph.nodes[name], self.scope
        if node.tool or scope.stopped or not scope.opened:
            return False
        if not node.wires:
            return name not in scope.fired
        new = False
        for index in node.wires:
            if self._has_new(index):
                new = True
            elif index not in scope.last and not (self.graph.wires[index].optional and index in scope.closed):
                return False
        return new

    def _has_new(self, index: int) -> bool:
        return self.scope.closed.get(index, False) if self.graph.wires[index].collect else index in self.scope.queues

    def _dead(self, index: int) -> bool:
        """Whether a wire has streaming blocks upstream, all of which were skipped."""
        streams = self.topology.names(self.topology.upstream[index] & self.topology.streaming)
        return bool(streams) and not any(name in self.scope.fired for name in streams)
