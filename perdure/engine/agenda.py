"""Which of the nodes and steps that could go ahead does so next. It keeps what a run has open within bounds."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from perdure.engine.state import Phase, State, Step
from perdure.engine.wires import Wires
from perdure.graph.plan import Graph, Lane, Node

MAX_OPEN = 2000
"""With this much open, a node or a fan that has something open already waits for room. That bounds the state."""
MAX_NESTED = 4000
"""With this much, only the deepest scopes may open further ones, and so the run goes depth first."""

Candidate: TypeAlias = tuple[str, str] | str
"""A node that can fire, as (scope, name), or the id of a step that has something to do."""


def size(part: Node | Graph) -> int:
    """What an open step or scope counts for: each of its wires may hold a value."""
    return 1 + len(part.wires) // 8


class Agenda:
    def __init__(
        self,
        state: State,
        wires: Mapping[str, Wires],
        children: Mapping[str, Collection[str]],
        lane_of: Callable[[Step], Lane],
    ) -> None:
        self._state, self._wires, self._children, self._lane_of = state, wires, children, lane_of
        self._candidates: dict[Lane, dict[Candidate, None]] = {Lane.BURST: {}, Lane.ACTIVITY: {}}
        self._crowded: dict[Candidate, Lane] = {}
        self._too_shallow: list[str] = []
        self.load = 0

    def add(self, lane: Lane, candidate: Candidate) -> None:
        self._candidates[lane][candidate] = None

    def add_nodes(self, scope: str, names: Iterable[str]) -> None:
        for name in names:
            node = self._wires[scope].graph.nodes[name]
            self.add(node.lane if node.approval is None else Lane.ACTIVITY, (scope, name))

    def remove(self, lane: Lane, candidate: Candidate) -> None:
        del self._candidates[lane][candidate]

    def scope_closed(self) -> None:
        self._candidates[Lane.BURST].update(dict.fromkeys(self._too_shallow))
        self._too_shallow = []

    def next(self, lane: Lane) -> Candidate | None:
        """The oldest candidate that may go ahead. The others are offered again when what holds them back ends."""
        if self._state.paused:
            return None
        crowded = self.load >= MAX_OPEN
        while self._crowded and not crowded:
            held, its_lane = self._crowded.popitem()
            self.add(its_lane, held)
        candidates = self._candidates[lane]
        deepest = max(scope.depth for scope in self._state.scopes.values()) if self.load >= MAX_NESTED else 0
        while candidates:
            candidate = next(iter(candidates))
            if (already_open := self._room(candidate, lane)) is not None:
                if crowded and already_open:
                    self._crowded[candidate] = lane
                elif deepest and isinstance(candidate, str) and self._opens_above(candidate, deepest):
                    self._too_shallow.append(candidate)
                else:
                    return candidate
            del candidates[candidate]
        return None

    def _opens_above(self, key: str, depth: int) -> bool:
        step = self._state.steps[key]
        return step.phase is Phase.CHILDREN and self._state.scopes[step.scope].depth < depth

    def _room(self, candidate: Candidate, lane: Lane) -> int | None:
        """How much a candidate has open already, or None if it cannot go ahead."""
        if isinstance(candidate, tuple):
            key, name = candidate
            if (wires := self._wires.get(key)) is None or not wires.able & wires.topology.bit[name]:
                return None
            firings = wires.scope.open.get(name, [])
            return None if self._at_limit(wires, name, firings) else len(firings)
        if (step := self._state.steps.get(candidate)) is None or self._lane_of(step) is not lane:
            return None
        if step.phase is Phase.CHILDREN and (fan := step.fan):
            children = len(self._children.get(candidate, ()))
            return children if fan.started < fan.total and children < fan.concurrency and not fan.stopped else None
        if step.caller and not (step.part or step.halted):  # A call of a tool, which waits for those before it.
            firings = self._wires[step.scope].scope.open[step.node]
            if self._at_limit(self._wires[step.scope], step.node, firings[: firings.index(candidate)]):
                return None
        return 0 if step.phase is Phase.READY else None

    def _at_limit(self, wires: Wires, name: str, firings: list[str]) -> bool:
        limit = wires.graph.nodes[name].concurrency
        return bool(limit and sum(self._state.steps[step].phase is not Phase.DONE for step in firings) >= limit)
