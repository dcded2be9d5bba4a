"""Registers the activities and the workflow with Temporal, and keeps the activities' heartbeats."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

from temporalio import activity
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker, WorkflowInstance, WorkflowInstanceDetails
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from perdure.activities import proposals
from perdure.activities.burst import Burst
from perdure.activities.frame import Frame, RunView
from perdure.activities.outcomes import Again, Verdict
from perdure.activities.step import StepRun
from perdure.activities.turn import TurnFrame
from perdure.activities.world import world_of
from perdure.blocks.confined import Confined
from perdure.blocks.context import WorldError
from perdure.engine.jobs import Failed
from perdure.errors import Unavailable
from perdure.graph.tools import TURN
from perdure.services import runs
from perdure.services.agents.errands import Errands
from perdure.services.health import OUTAGE
from perdure.services.platform import Platform
from perdure.workflows import messages
from perdure.workflows.calls import STEP_FAILED
from perdure.workflows.messages import BurstCall, BurstReply, Proposal, RunRef, StepCall, StepReply
from perdure.workflows.payloads import adapter
from perdure.workflows.run import RunGraph

MAX_ACTIVITIES = 500
DRAIN = timedelta(seconds=10)


class _Sandbox(SandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        """The codec needs only the run's id. The SDK would enter the sandbox for each payload to learn more."""
        instance, context = (
            super().create_instance(det),
            WorkflowSerializationContext(det.info.namespace, det.info.workflow_id),
        )
        instance.get_serialization_context = lambda command_info: context  # type: ignore[method-assign]
        return instance


SANDBOX = _Sandbox(restrictions=SandboxRestrictions.default.with_passthrough_modules("perdure.engine", "perdure.graph"))

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Activities:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._confined = Confined()
        self._attempts: dict[tuple[UUID, str, int], tuple[StepRun, asyncio.Task[Verdict]]] = {}
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def worker(self) -> Worker:
        return Worker(
            self._platform.temporal,
            task_queue=messages.TASK_QUEUE,
            workflows=[RunGraph],
            activities=[self.step, self.burst, self.propose],
            workflow_runner=SANDBOX,
            max_concurrent_activities=MAX_ACTIVITIES,
            max_concurrent_local_activities=16,
            max_cached_workflows=300,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=1.5),
            graceful_shutdown_timeout=DRAIN,
        )

    async def close(self) -> None:
        await self._confined.close()

    @activity.defn(name=messages.STEP)
    async def step(self, call: StepCall) -> StepReply:
        with _outages():
            verdict = await self._attend(call)
        if isinstance(verdict, Again):
            raise ApplicationError(
                verdict.message, type=verdict.code, next_retry_delay=timedelta(seconds=verdict.delay)
            )
        reply = StepReply(verdict, len(adapter(StepReply).dump_json(StepReply(verdict), exclude_defaults=True)))
        if isinstance(verdict, Failed):  # So that the step shows as failed in Temporal's UI.
            raise ApplicationError(
                verdict.error.message, STEP_FAILED, reply, type=verdict.error.code, non_retryable=True
            )
        return reply

    async def _attend(self, call: StepCall) -> Verdict:
        """The attempt runs in a task of its own. If Temporal loses sight of this activity, as when Temporal itself
        restarts, the attempt goes on, and the retry waits for it here instead of calling and paying again."""
        key = (call.run.id, call.job.step, call.job.call)
        parts = (await self._view(call.run), call.job, self._platform.values(call.run.workspace, call.run.id))
        if key not in self._attempts:
            frame = TurnFrame(self._platform, *parts) if call.job.part == TURN else Frame(*parts)
            new = StepRun(self._platform, frame, lambda name: self._queues.setdefault(name, asyncio.Lock()))
            self._attempts[key] = (new, asyncio.create_task(new.run()))
            self._attempts[key][1].add_done_callback(lambda _: self._attempts.pop(key))
        step, task = self._attempts[key]
        try:
            return await _beating(task)
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            while details and details.cancel_requested and await step.outlasts_deadline():
                if (await asyncio.wait([task], timeout=1))[0]:
                    return task.result()
                activity.heartbeat()
            if details and (details.cancel_requested or details.worker_shutdown):
                step.cancelling = details.cancel_requested
                task.cancel()
                await asyncio.wait([task], timeout=5)
            raise

    @activity.defn(name=messages.BURST)
    async def burst(self, call: BurstCall) -> BurstReply:
        with _outages():
            work = Burst(self._platform, await self._view(call.run), call).run()
            if activity.info().is_local:
                return await work
            task = asyncio.create_task(work)
            try:
                return await _beating(task)
            finally:
                task.cancel()

    @activity.defn(name=messages.PROPOSE)
    async def propose(self, proposal: Proposal) -> None:
        with _outages():
            await proposals.propose(self._platform, proposal)

    async def _view(self, run: RunRef) -> RunView:
        platform = self._platform
        world = world_of(platform, self._confined, run)
        program = await platform.plans.load(run.workspace, run.plan)
        row = await runs.get(platform, run.workspace, run.id) if run.is_retry or run.dry else None
        lineage, redo = ([UUID(earlier) for earlier in row.lineage], row.redo) if row else ([], {})
        dry, errands = row.dry_run if row else None, partial(Errands, platform, run.workspace, run.id, program.plan)
        return RunView(run.id, run.workspace, program, platform.registry, world, lineage, redo, dry, errands)


async def _beating(task: asyncio.Task[_T]) -> _T:
    while not (await asyncio.wait([task], timeout=0.5))[0]:
        activity.heartbeat()
    return task.result()


@contextmanager
def _outages() -> Iterator[None]:
    """Whatever is not the block's doing is retried soon and without end, and shows on the run as what it waits for."""
    try:
        yield
    except (Unavailable, WorldError) as error:
        raise ApplicationError(str(error), type=OUTAGE, next_retry_delay=timedelta(seconds=1)) from None
    except Exception as error:
        _log.exception("An activity failed")
        message = f"Perdure raised {type(error).__name__}. See the worker's log."
        raise ApplicationError(message, type=OUTAGE, next_retry_delay=timedelta(seconds=3)) from None
