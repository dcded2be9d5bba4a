"""Asks Temporal why a run is not moving, and keeps the record in agreement with what Temporal says."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlmodel import select
from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from perdure.engine.state import Note
from perdure.services import records
from perdure.services.platform import Platform
from perdure.store.tables import Outbox, Run, now

QUIET = timedelta(seconds=2)
OUTAGE = "outage"
"""The type of an activity's failure that is the platform's fault, not the block's."""

_NO_WORKER = "No worker is taking its tasks. Start one with `perdure worker`."


@dataclass(frozen=True)
class Stall:
    since: datetime
    detail: str


async def examine(platform: Platform, run: Run) -> tuple[Run, Stall | None]:
    """The run, closed if its workflow has ended without it, and what holds it up if the platform does."""
    if run.finished_at or now() - run.updated_at < QUIET:
        return run, None
    async with platform.database.transaction() as session:
        unsent = (await session.exec(select(Outbox.id).where(Outbox.run_id == run.id).limit(1))).first() is not None
    try:
        found = await platform.temporal.get_workflow_handle(str(run.id)).describe(rpc_timeout=timedelta(seconds=1))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            return run, Stall(run.updated_at, "Temporal cannot be reached.")
        # Temporal may only have been pointed elsewhere, so this alone does not end the record.
        lost = "Temporal has no workflow for this run. If its data is lost, use `perdure cancel --force`, then retry."
        waits = unsent and (await platform.cipher.obstacle() or "It has not been handed to Temporal yet.")
        return run, Stall(run.updated_at, waits or lost)
    if found.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        if (unsent or _may_lack_a_key(found.raw_description)) and (obstacle := await platform.cipher.obstacle()):
            return run, Stall(run.updated_at, obstacle)
        for activity in found.raw_description.pending_activities:
            await platform.cipher.reveal(activity.last_failure, run.id)
        return run, _stall(found.raw_description)
    async with platform.journal(run.workspace_id, run.id) as journal:
        if journal.run.finished_at is None:
            ending = found.status.name.lower().replace("_", " ") if found.status else "closed"
            await records.close(journal, "failed", [Note("terminated", f"Its workflow was {ending} in Temporal.")])
    return journal.run, None


def _may_lack_a_key(found: DescribeWorkflowExecutionResponse) -> bool:
    """Without its key a workflow task hangs, and an activity fails in the SDK, whose failures have no type."""
    failures = (activity.last_failure for activity in found.pending_activities if activity.HasField("last_failure"))
    return found.HasField("pending_workflow_task") or any(not f.application_failure_info.type for f in failures)


def _stall(found: DescribeWorkflowExecutionResponse) -> Stall | None:
    if found.HasField("pending_workflow_task"):
        task = found.pending_workflow_task
        since = task.original_scheduled_time.ToDatetime(UTC)
        if task.attempt > 2:
            return Stall(since, "Its workflow task keeps failing. See the worker's log, and run `perdure doctor`.")
        if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED and now() - since > QUIET / 2:
            return Stall(since, _NO_WORKER)
    for activity in found.pending_activities:
        since = activity.scheduled_time.ToDatetime(UTC)
        if activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
            continue
        if activity.last_failure.application_failure_info.type == OUTAGE:
            return Stall(since, activity.last_failure.message)
        if now() - since > QUIET:  # A retry is scheduled for the moment that its delay ends.
            return Stall(since, _NO_WORKER)
    return None
