"""The ways in which a call of a step can end. Each is written to the step's row, and told to the workflow."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TypeAlias

from perdure.activities.frame import Frame
from perdure.blocks.failures import BlockError, TryAgain, Uncertain
from perdure.blocks.runner import Yields
from perdure.engine import jobs
from perdure.engine.state import Note, Reason
from perdure.graph.values import Json
from perdure.services import records
from perdure.store.journal import Journal
from perdure.store.tables import Step
from perdure.store.values import decode


@dataclass(frozen=True)
class Again:
    """Temporal is to try the step again after `delay` seconds."""

    code: str
    message: str
    delay: float
    queue: str | None = None
    """What it waits its turn for. It first does so for a while in this activity."""


Verdict: TypeAlias = jobs.Outcome | Again


class Outcomes:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._job = frame, frame.job
        self.fallbacks: Sequence[dict[str, Json]] = ()

    async def finish(self, journal: Journal, row: Step, yields: Yields) -> jobs.Outcome:
        outcome: jobs.Outcome
        try:
            if self._job.gate:
                row.outputs = self._frame.pins(dict(yields))
                outcome = jobs.Cleared([decode(row.outputs["approved"])])
            else:
                outcome, row.outputs = await self._frame.finish(journal, row, yields)
        except BlockError as error:
            row.maybe_done = True
            return self.fail(journal, row, error)
        row.error = None
        records.finish(journal, row, "completed", **({"reused": True} if row.reused_from else {}))
        return outcome

    def fail(self, journal: Journal, row: Step, error: BlockError) -> jobs.Failed:
        outcome = self._frame.failed(error)
        row.error = asdict(outcome.error)
        records.finish(journal, row, "failed", error=row.error)
        return outcome

    def wait(
        self, journal: Journal, row: Step, reason: Reason, deadline: float | None = None, **data: Json
    ) -> jobs.Waiting:
        records.wait(journal, row, reason, **data)
        return jobs.Waiting(reason, deadline, memo=self._job.memo)

    async def withdraw(self, journal: Journal, row: Step) -> jobs.Withdrawn:
        if row.finished_at is None:
            await records.withdraw_approvals(journal, row.id)
            await records.stop_children(journal, row.id)
            records.abandon(journal, row)
        return jobs.Withdrawn("stopped")

    def failed_attempt(self, journal: Journal, row: Step, error: BlockError, *, wrote: bool) -> Verdict:
        retry = self._frame.node.retry
        row.failures += 1
        row.maybe_done |= isinstance(error, Uncertain) or wrote
        row.error = asdict(Note(error.code, error.message, row.node))
        if isinstance(error, Uncertain) and row.effect == "once":
            return self.wait(journal, row, Reason.OUTCOME_UNKNOWN, error=row.error)
        if not isinstance(error, TryAgain) or row.failures >= retry.attempts:
            return self.fall_back(journal, row, error)
        backoff = retry.delay * retry.backoff ** min(row.failures - 1, 100)
        delay = max(min(backoff, retry.max_delay), error.after or 0)
        journal.log("step.retrying", row.id, row.node, error=row.error, attempt=row.attempts, delay=delay)
        return Again(error.code, error.message, delay)

    def fall_back(self, journal: Journal, row: Step, error: BlockError) -> Verdict:
        if row.fallbacks >= len(self.fallbacks):
            return self.fail(journal, row, error)
        changes, row.fallbacks, row.failures = self.fallbacks[row.fallbacks], row.fallbacks + 1, 0
        note = asdict(Note(error.code, error.message, row.node))
        journal.log("step.retrying", row.id, row.node, error=note, attempt=row.attempts, delay=0, fallback=changes)
        return Again(error.code, error.message, 0.01)
