"""What the engine asks to have done, and the outcomes that a step can report."""

from dataclasses import dataclass, field
from typing import TypeAlias

from perdure.engine.parcels import ByWire, Parcels
from perdure.engine.state import Call, Fan, Note, Reason
from perdure.graph.values import Json


@dataclass(frozen=True, slots=True)
class RunStep:
    """Run a step, or call it again after a wait. Answered by `Reported`."""

    step: str
    node: str
    call: int = 1
    """How many jobs the step has had, this one included."""
    graph: str = ""
    scope: str = ""
    place: str = ""
    depth: int = 0
    args: ByWire = field(default_factory=dict)
    undo: bool = False
    gate: bool = False
    """Only ask for the approval of its inputs."""
    approved: Parcels = field(default_factory=list)
    timed_out: bool = False
    memo: Parcels = field(default_factory=list)
    fan: Fan | None = None
    """Its scopes, all of which have ended."""
    halted: bool = False
    """Withdraw it instead of going on."""
    caller: str | None = None
    """The agent's step that asked for this one."""
    given: Parcels = field(default_factory=list)
    part: str = ""
    reserving: list[str] = field(default_factory=list)
    """The nodes with a reserve that are at work, or may yet be."""


@dataclass(frozen=True, slots=True)
class OpenScope:
    """Bind a graph's inputs and send them down their wires. Answered by `Opened`."""

    scope: str
    graph: str
    inputs: Parcels
    item: Parcels
    index: int


@dataclass(frozen=True, slots=True)
class RecallUndo:
    """Read the newest of these entries of a scope's undo log. Answered by `Recalled`."""

    scope: str
    entries: Parcels


@dataclass(frozen=True, slots=True)
class CloseScope:
    """Turn a finished scope's wires into its outputs. Answered by `Closed`."""

    scope: str
    graph: str
    index: int
    outputs: dict[str, Parcels]
    skipped: list[str]
    failure: Note | None


Job: TypeAlias = RunStep | OpenScope | RecallUndo | CloseScope

# Outcomes are told apart in JSON by their first field, so no two may share its name.


@dataclass(frozen=True, slots=True)
class Done:
    sent: ByWire
    undo: Json = None
    """What undoing it will need. It is small: values in it are parcels."""
    then: list[list[Call]] = field(default_factory=list)
    """From a turn: what its agent calls next."""
    answer: Parcels = field(default_factory=list)
    """From the last turn: what its agent is called again with."""


@dataclass(frozen=True, slots=True)
class Failed:
    error: Note
    on_error_pin: ByWire = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Waiting:
    reason: Reason
    deadline: float | None = None
    signal: str | None = None
    memo: Parcels = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Cleared:
    approved: Parcels


@dataclass(frozen=True, slots=True)
class Spawned:
    fan: Fan


@dataclass(frozen=True, slots=True)
class Calling:
    rounds: list[list[Call]]
    until: float | None = None


@dataclass(frozen=True, slots=True)
class Withdrawn:
    withdrawn: str


Outcome: TypeAlias = Done | Failed | Waiting | Cleared | Spawned | Calling | Withdrawn
