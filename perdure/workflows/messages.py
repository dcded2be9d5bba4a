"""What passes between the API, the workflow and the activities.

All of it lies in histories that later versions must replay: a new field needs a default, and no default may change.
"""

from dataclasses import dataclass, field
from typing import Literal
from uuid import UUID

from temporalio.common import SearchAttributeKey

from perdure.engine.jobs import Outcome, RunStep
from perdure.engine.parcels import Parcel
from perdure.engine.state import Note
from perdure.graph.plan import Plan
from perdure.graph.values import Json

WORKFLOW = "perdure.run"
TASK_QUEUE = "perdure"
STEP, BURST, PROPOSE = "step", "burst", "propose-decision"
DECISION, COMMAND = "decision", "command"
GRAPH_ATTRIBUTE = SearchAttributeKey.for_keyword("PerdureGraph")
WORKSPACE_ATTRIBUTE = SearchAttributeKey.for_keyword("PerdureWorkspace")


@dataclass(frozen=True)
class RunRef:
    id: UUID
    workspace: UUID
    plan: str
    is_retry: bool = False
    dry: bool = False


@dataclass(frozen=True)
class Command:
    """Something that the API has committed. `seq` counts from 1 in each run."""

    seq: int
    kind: Literal["wake", "signal", "pause", "resume", "stop"]
    step: str | None = None
    name: str = ""
    payload: Parcel = field(default_factory=Parcel)


@dataclass(frozen=True)
class Start:
    run: RunRef
    plan: Plan
    state: dict[str, Json]
    bursts: int = 0
    applied: int = 0
    early: list[Command] = field(default_factory=list)
    """Commands that overtook one before them."""


@dataclass(frozen=True)
class StepCall:
    run: RunRef
    job: RunStep


@dataclass(frozen=True)
class StepReply:
    outcome: Outcome
    weight: int = 0
    """About the bytes of this reply. It is measured outside the workflow, so that a replay sees the same number."""


@dataclass(frozen=True)
class BurstCall:
    run: RunRef
    number: int
    state: dict[str, Json]
    busy: bool = False
    """Whether activities are in flight."""
    commands: int = 0
    """How many of the run's commands the state has taken in."""


@dataclass(frozen=True)
class Ending:
    status: Literal["completed", "failed", "cancelled"]
    outputs: Json = None
    """None if they are too large to repeat here."""
    errors: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class BurstReply:
    ran: dict[str, int] = field(default_factory=dict)
    """How many steps each node ran, for whoever reads the history."""
    patch: dict[str, Json] = field(default_factory=dict)
    parked: bool = False
    ending: Ending | None = None
    weight: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Proposal:
    """A `decision` signal that did not come through the API."""

    run: RunRef
    body: Json
