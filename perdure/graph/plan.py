"""A compiled graph: everything that a run needs to know, with names resolved and defaults decided.

Plans are stored with runs and travel in histories, so a new field needs a default and no default may change.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from perdure.graph.paths import Path
from perdure.graph.values import Json

INPUTS = "inputs"
"""The source that stands for a graph's inputs; as a pin in `undo`, for the inputs of the step being undone."""
ERROR = "error"
ROOT = ""


class Lane(StrEnum):
    BURST = "burst"
    ACTIVITY = "activity"


@dataclass(frozen=True)
class Source:
    node: str
    pin: str | None = None
    """None stands for the node's successful end."""
    path: Path = ()


@dataclass(frozen=True)
class Wire:
    sources: tuple[Source, ...]
    node: str | None = None
    """The node that it feeds; None for an output or an `undo`."""
    target: Path = ()
    """Empty for `after`."""
    static: bool = False
    optional: bool = False
    collect: bool = False
    skip: bool = False
    lends: int | None = None
    """The wire of a tool, for whose calls an agent takes this value."""


@dataclass(frozen=True)
class Retry:
    attempts: int = 3
    delay: float = 1
    backoff: float = 2
    max_delay: float = 60


@dataclass(frozen=True)
class Input:
    type: str = "any"
    required: bool = True
    default: Json = None
    description: str = ""


@dataclass(frozen=True)
class Node:
    block: str
    lane: Lane = Lane.BURST
    wires: tuple[int, ...] = ()
    streams: bool = False
    once: bool = False
    """It can fire at most once in a scope."""
    tool: bool = False
    retry: Retry = Retry()
    timeout: float = 300
    concurrency: int | None = None
    credential: str | None = None
    approval: dict[str, Json] | None = None
    undo: "Node | None" = None
    calls: str | None = None
    reserve: float = 0
    """The credits of the run's budget that other nodes must leave for it."""
    constants: dict[str, Json] = field(default_factory=dict)
    tools: tuple[str, ...] = ()
    parts: "dict[str, Node]" = field(default_factory=dict)
    """The steps that are run on its behalf, such as an agent's turns."""
    description: str = ""
    parameters: dict[str, Input] | None = None
    sample: dict[str, Json] | None = None

    def action(self, undo: bool, part: str) -> "Node":
        return self.parts[part] if part else self.undo if undo and self.undo else self


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, Node] = field(default_factory=dict)
    wires: tuple[Wire, ...] = ()
    outputs: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    max_steps: int = 10_000
    keep_going: bool = False
    wait_for_review: bool = True
    description: str = ""

    def actions(self) -> list[Node]:
        """Its nodes, and their undos and parts."""
        return [action for node in self.nodes.values() for action in (node, node.undo, *node.parts.values()) if action]


@dataclass(frozen=True)
class Plan:
    name: str
    graphs: dict[str, Graph]
    timeout: float | None = None
    fail_at_cap: bool = False
    kept_above: float = 0
    """The credits of a shared budget that the runs above this one have reserved."""

    def outline(self) -> Self:
        """The plan without users' data: all that scheduling needs, and small enough for a history."""
        graphs = {
            key: replace(
                graph, inputs={}, description="", nodes={name: _bare(node) for name, node in graph.nodes.items()}
            )
            for key, graph in self.graphs.items()
        }
        return replace(self, graphs=graphs)


def _bare(node: Node) -> Node:
    undo, parts = node.undo and _bare(node.undo), {name: _bare(part) for name, part in node.parts.items()}
    node = replace(node, constants={}, description="", parameters=None, sample=None)
    return replace(node, approval=node.approval and {}, undo=undo, parts=parts)
