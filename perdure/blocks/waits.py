"""How a block waits without holding a worker: it raises one of these, and is run again from the top afterwards."""

from dataclasses import dataclass, field

from perdure.graph.durations import MAX_SECONDS
from perdure.graph.model import Approval
from perdure.graph.values import Json


class Suspension(BaseException):
    """Not a failure, so a block's own `except Exception` lets it pass."""


class CallAgain(Suspension):
    """Run the block again after `seconds`, on a Temporal timer. It then finds `memo` in `ctx.memo`."""

    def __init__(self, seconds: float, memo: Json = None) -> None:
        if not 0 <= seconds <= MAX_SECONDS:
            raise ValueError(f"CallAgain takes from 0 seconds to ten years, not {seconds}.")
        self.seconds = seconds
        self.memo = memo


@dataclass
class AwaitSignal(Suspension):
    """Afterwards `ctx.memo` is the payload, unless `ctx.timed_out`."""

    name: str
    seconds: float | None


@dataclass
class AwaitRun(Suspension):
    """Until a run that this step has started ends. Afterwards `ctx.memo` is its id."""

    run: str


@dataclass
class Converse(Suspension):
    """Take turns with a model. Afterwards `ctx.memo` is `{text, turns}` or `{error}`, unless time ran out first."""

    inputs: dict[str, Json]
    seconds: float | None


@dataclass
class AskPerson(Suspension):
    """Afterwards `ctx.memo` is `{status, data, comment}`. A review is what `wait_for_review: false` waves through."""

    terms: Approval
    data: Json
    review: bool = False


@dataclass
class RunGraph(Suspension):
    """Run the node's sub-graph once, or once for each item. Afterwards `ctx.memo` lists what each gave, in order:
    `{index, outputs}` or `{index, error}`."""

    inputs: dict[str, Json] = field(default_factory=dict)
    items: list[Json] | None = None
    concurrency: int = 1
    skip_failures: bool = False
