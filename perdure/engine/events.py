"""What the engine can be told."""

from dataclasses import dataclass, field
from typing import TypeAlias

from perdure.engine.jobs import Outcome
from perdure.engine.parcels import ByWire, Parcel, Parcels
from perdure.engine.state import Note


@dataclass(frozen=True, slots=True)
class Reported:
    step: str
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Lost:
    """No outcome of this step's job will be reported, so the same job is to be handed out again."""

    step: str


@dataclass(frozen=True, slots=True)
class Opened:
    scope: str
    sent: ByWire = field(default_factory=dict)
    failure: Note | None = None
    label: str = ""


@dataclass(frozen=True, slots=True)
class Recalled:
    """The undo of `step`, a firing of `node` in `graph`, runs with these arguments."""

    scope: str
    step: str
    graph: str
    node: str
    args: ByWire
    older: Parcels
    """The other entries that the job had, oldest first."""


@dataclass(frozen=True, slots=True)
class Closed:
    scope: str
    result: Parcels
    failure: Note | None = None
    """Why its outputs could not be gathered."""


@dataclass(frozen=True, slots=True)
class Signalled:
    name: str
    payload: Parcel


@dataclass(frozen=True, slots=True)
class Woken:
    """Something that a step waits for may have changed. Without a step: the budget, the credits or a pause."""

    step: str | None = None


@dataclass(frozen=True, slots=True)
class TimePassed:
    now: float


@dataclass(frozen=True, slots=True)
class Stopped:
    """The run that started this one no longer waits for it."""


@dataclass(frozen=True, slots=True)
class Paused:
    paused: bool


@dataclass(frozen=True, slots=True)
class Cancelled:
    pass


Event: TypeAlias = (
    Reported | Lost | Opened | Recalled | Closed | Signalled | Woken | TimePassed | Stopped | Paused | Cancelled
)
