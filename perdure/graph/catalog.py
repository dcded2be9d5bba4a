"""What the compiler is told about blocks. It never imports one."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from perdure.graph.explain import Finding
from perdure.graph.paths import Path
from perdure.graph.plan import Lane
from perdure.graph.values import Json


@dataclass(frozen=True)
class BlockSpec:
    id: str
    lane: Lane
    inputs: Json
    """JSON Schema of the inputs."""
    outputs: Json
    """JSON Schema of the outputs, `error` included."""
    check: Callable[[dict[str, Json], Set[Path]], Iterable[Finding]]
    """What is wrong with a node's constants, given the paths that are wired."""
    check_sample: Callable[[dict[str, Json]], Iterable[Finding]]
    streams: frozenset[str] = frozenset()
    branches: frozenset[str] = frozenset()
    """Pins that a successful step may leave silent."""
    templates: frozenset[str] = frozenset()
    supplies: frozenset[str] | None = None
    """For a block that runs a sub-graph: the sub-graph's inputs that the block itself fills."""
    asks: bool = False
    """It succeeds whatever the person decides."""
    sensitive: bool = False
    takes_credential: bool = True
    parts: Mapping[str, str] = field(default_factory=dict)
    """For an agent: the blocks of its turns and of its built-in tools, by name."""
    internal: bool = False
    """Only Perdure itself runs it, as a part of another block."""
    lists_with: str | None = None
    """For a block that stands for many tools: the block that lists them."""


Catalog: TypeAlias = Mapping[str, BlockSpec]
