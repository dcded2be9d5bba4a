"""How the workflow calls each activity: time-outs, retry policies and labels."""

from contextlib import suppress
from datetime import timedelta
from typing import cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    FailureError,
    RetryState,
    is_cancelled_exception,
)

from perdure.graph.plan import Node
from perdure.workflows import messages
from perdure.workflows.messages import BurstCall, BurstReply, Proposal, StepCall, StepReply
from perdure.workflows.payloads import adapter

HEARTBEAT_TIMEOUT = timedelta(seconds=6)
STEP_FAILED = "step-failed"
"""The first detail of an activity's failure that carries the step's reply as its second."""

_BOOKKEEPING = timedelta(seconds=60)
_UNTIL_IT_WORKS = RetryPolicy(initial_interval=timedelta(seconds=1), maximum_interval=timedelta(seconds=3))


async def step(call: StepCall, node: Node) -> StepReply | None:
    """None if it was interrupted, by a cancel or by the run's deadline.

    Temporal retries by the node's policy. If crashes and outages use that up, the step is scheduled once more
    without a limit: its record counts the block's own failures, and ends it when those reach `attempts`."""
    job, retry = call.job, node.retry
    policy = RetryPolicy(
        initial_interval=timedelta(seconds=retry.delay),
        backoff_coefficient=retry.backoff,
        maximum_interval=timedelta(seconds=retry.max_delay),
        maximum_attempts=retry.attempts,
    )
    while True:
        try:
            reply: StepReply = await workflow.execute_activity(
                messages.STEP,
                call,
                result_type=StepReply,
                summary=job.node
                + f" ({job.part})" * bool(job.part)
                + (" (approval)" if job.gate else " (undo)" if job.undo else ""),
                start_to_close_timeout=timedelta(seconds=node.timeout) + _BOOKKEEPING,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=policy,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            return reply
        except ActivityError as error:
            cause = error.cause
            if isinstance(cause, ApplicationError) and cause.details[:1] == (STEP_FAILED,):
                return adapter(StepReply).validate_python(cause.details[1])
            interrupted = isinstance(cause, CancelledError) or error.retry_state == RetryState.CANCEL_REQUESTED
            if interrupted or workflow.cancellation_reason() is not None:
                return None
            policy = _UNTIL_IT_WORKS


async def burst(call: BurstCall, label: str) -> BurstReply:
    """A local activity. If that fails, a regular one takes over, since it can retry without adding to the history."""
    try:
        reply = await workflow.execute_local_activity(
            messages.BURST,
            call,
            result_type=BurstReply,
            summary=label,
            start_to_close_timeout=timedelta(seconds=120),
            retry_policy=RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_attempts=3),
        )
    except FailureError as error:
        if is_cancelled_exception(error):
            raise
        reply = await workflow.execute_activity(
            messages.BURST,
            call,
            result_type=BurstReply,
            summary=label,
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=_UNTIL_IT_WORKS,
        )
    return cast(BurstReply, reply)


async def propose(proposal: Proposal) -> None:
    with suppress(ActivityError):  # Only a cancel ends its retries.
        await workflow.execute_activity(
            messages.PROPOSE,
            proposal,
            summary="decision from Temporal",
            start_to_close_timeout=timedelta(seconds=10),
            retry_policy=_UNTIL_IT_WORKS,
        )
