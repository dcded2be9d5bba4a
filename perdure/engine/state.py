"""Everything that the engine knows of a run in progress.

States cross deploys inside histories, so a new field needs a default and no default may change. Users' data
appears only inside lists of parcels, which is what lets `snapshot` treat everything else as structure.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from perdure.engine.parcels import ByWire, Parcels


@dataclass(frozen=True, slots=True)
class Note:
    """An error or a warning, as it appears on the `error` pin and on a run."""

    code: str
    message: str
    node: str | None = None


class Reason(StrEnum):
    APPROVAL = "approval"
    SIGNAL = "signal"
    TIMER = "timer"
    BUDGET = "budget"
    CREDITS = "credits"
    RUN = "run"
    OUTCOME_UNKNOWN = "outcome_unknown"
    PAUSED = "paused"


class Phase(StrEnum):
    READY = "ready"
    RUNNING = "running"
    WAITING = "waiting"
    CHILDREN = "children"
    CALLING = "calling"
    DONE = "done"
    """Finished, with outputs that wait for an earlier firing of the node."""


@dataclass(slots=True)
class Fan:
    """The scopes that one step runs: one for each of `items`, or a single one if there is no list."""

    graph: str
    inputs: Parcels
    items: Parcels | None = None
    total: int = 1
    concurrency: int = 1
    skip_failures: bool = False
    place: str = ""
    """What its scopes are known by from one retry of the run to the next."""
    labels: Parcels = field(default_factory=list)
    """In a retry: what each item is known by, since some may have been mended."""
    started: int = 0
    done: int = 0
    failed: int = 0
    results: Parcels = field(default_factory=list)
    """`{index, outputs}` or `{index, error}`, in the order in which the scopes ended."""
    stopped: bool = False


@dataclass(slots=True)
class Call:
    """A step that an agent asks for: a firing of a tool's node, or a `part` of a node."""

    step: str
    node: str
    given: Parcels = field(default_factory=list)
    part: str = ""
    vital: bool = False
    """If it fails, so does the agent. Otherwise the next turn finds the failure in the record."""


@dataclass(slots=True)
class Step:
    scope: str
    node: str
    phase: Phase
    args: ByWire = field(default_factory=dict)
    calls: int = 0
    undoes: str | None = None
    """For a step that undoes another: the graph that its node is in, which may be a finished sub-graph."""
    approved: Parcels = field(default_factory=list)
    """The inputs that a person approved. They replace `args`."""
    reason: Reason | None = None
    deadline: float | None = None
    signal: str | None = None
    memo: Parcels = field(default_factory=list)
    """What the step gets when it is called again: its own note, or a signal's payload."""
    timed_out: bool = False
    nudged: bool = False
    """It was woken while running, so a wait that it reports may already be over."""
    halted: bool = False
    fan: Fan | None = None
    sent: ByWire = field(default_factory=dict)
    rounds: list[list[Call]] = field(default_factory=list)
    """For an agent: the calls still to come. Those of a round run side by side, once the round before has ended."""
    caller: str | None = None
    given: Parcels = field(default_factory=list)
    part: str = ""
    vital: bool = False


@dataclass(slots=True)
class Scope:
    """One execution of one graph."""

    graph: str
    caller: str | None = None
    index: int = 0
    depth: int = 0
    place: str = ""
    item: Parcels = field(default_factory=list)
    """Until it is opened: its item of a fan and that item's label, or the run's inputs."""
    opened: bool = False
    queues: ByWire = field(default_factory=dict)
    last: ByWire = field(default_factory=dict)
    closed: dict[int, bool] = field(default_factory=dict)
    """Optional and collect wires that nothing more can reach; True while a collected list is yet to be taken."""
    fired: dict[str, int] = field(default_factory=dict)
    steps: int = 0
    open: dict[str, list[str]] = field(default_factory=dict)
    """The steps of each node whose outputs are not delivered yet, in firing order."""
    stopped: bool = False
    failure: Note | None = None
    undo: Parcels = field(default_factory=list)
    """`[order, entry]` for each finished step that can be undone."""
    undoing: bool = False
    """Whether `undo` has been sorted, oldest first."""


@dataclass(slots=True)
class State:
    scopes: dict[str, Scope] = field(default_factory=dict)
    steps: dict[str, Step] = field(default_factory=dict)
    signals: dict[str, Parcels] = field(default_factory=dict)
    errors: list[Note] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)
    undoable: int = 0
    deadline: float | None = None
    paused: bool = False
    cancelled: bool = False

    def parcel_lists(self) -> Iterator[Parcels]:
        """Every list of parcels, so that a caller can move bulky ones to storage."""
        yield from self.signals.values()
        for scope in self.scopes.values():
            yield from (scope.item, scope.undo, *scope.queues.values(), *scope.last.values())
        for step in self.steps.values():
            yield from (step.approved, step.memo, step.given, *step.args.values(), *step.sent.values())
            yield from (call.given for calls in step.rounds for call in calls)
            if step.fan:
                yield from (step.fan.inputs, step.fan.items or [], step.fan.labels, step.fan.results)
