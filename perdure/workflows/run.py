"""The workflow: a thin driver of the engine.

Whatever happens (a step's reply, a signal, a timer) goes into an inbox, and one loop applies it. The engine
therefore never changes while a burst is working on a copy of it. A change to what this file does must be guarded
by `workflow.patched`.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.exceptions import ApplicationError

with workflow.unsafe.imports_passed_through():
    from pydantic import ValidationError

    from perdure.engine import events, jobs, snapshot
    from perdure.engine.parcels import weight
    from perdure.engine.scheduler import Engine, topologies
    from perdure.engine.state import Reason
    from perdure.graph.plan import Lane
    from perdure.workflows import calls, messages
    from perdure.workflows.messages import BurstCall, Command, Ending, Proposal, Start, StepCall, StepReply
    from perdure.workflows.payloads import adapter

MAX_IN_FLIGHT = 100
# Temporal refuses a workflow task's completion above 4 MB, and holds back signals and activities until it is sent.
TASK_BYTES = 1_000_000
TASK_SECONDS = 1.0
# Replies of this many bytes are followed by a burst, which moves values out of the state and into storage.
PACK_BYTES = 250_000
# A history is continued as new at the first quiet moment after ROLL_*, and nothing starts once it may reach FULL_*.
ROLL_EVENTS, ROLL_BYTES = 4000, 4_000_000
FULL_EVENTS, FULL_BYTES = 8000, 7_500_000
# Past LAST_*, which only signals can bring about, it does not wait: the steps in flight are picked up by the next one.
LAST_EVENTS, LAST_BYTES = 9000, 9_000_000
_REPLY_EVENTS, _REPLY_BYTES = 5, 34_000


@workflow.defn(name=messages.WORKFLOW)
class RunGraph:
    @workflow.init
    def __init__(self, start: Start) -> None:
        self._run, self._plan = start.run, start.plan
        self._graphs = topologies(start.plan)
        self._engine = Engine(self._graphs, snapshot.load(start.state))
        self._bursts, self._applied = start.bursts, start.applied
        self._early = {command.seq: command for command in start.early}
        self._inbox: list[events.Event] = []
        self._in_flight: dict[asyncio.Task[StepReply | None], str | None] = {}
        self._alarm: tuple[float, asyncio.Task[None]] | None = None
        self._parked = self._stirred = False
        self._unpacked = self._task_bytes = 0
        self._task_seconds = 0.0

    @workflow.run
    async def run(self, start: Start) -> dict[str, Any]:
        driver = asyncio.create_task(self._drive())
        while not driver.done():
            try:
                await workflow.wait([driver])
            except asyncio.CancelledError:
                if workflow.cancellation_reason() is None:
                    raise
                self._inbox.append(events.Cancelled())
        ending = driver.result()
        if ending is None:
            self._continue_as_new()
        if ending.status == "cancelled":
            # The record may learn of a cancel first. The request is on its way, and only it can end us as cancelled.
            await workflow.wait_condition(lambda: workflow.cancellation_reason() is not None)
            raise asyncio.CancelledError
        if ending.status == "failed":
            error = ending.errors[0]
            raise ApplicationError(f"{error.node}: {error.message}" if error.node else error.message, type=error.code)
        return {"status": ending.status, "outputs": ending.outputs}

    @workflow.signal(name=messages.DECISION)
    def decision(self, body: Any = None, *_: Any) -> None:
        """From the API, news of a decision. From anyone else, a proposal: the approval's row has the last word."""
        if isinstance(body, dict) and "seq" in body and "approve" not in body:
            self.command(body)
        else:
            self._launch(calls.propose(Proposal(self._run, body)))

    @workflow.signal(name=messages.COMMAND)
    def command(self, body: Any = None, *_: Any) -> None:
        self._stirred = True  # Even one that is ignored has made the history longer.
        with suppress(ValidationError):
            command: Command = adapter(Command).validate_python(body)
            if command.seq > self._applied:
                self._early[command.seq] = command
            elif command.kind == "wake":  # Harmless to repeat, and a copy sent by hand must not swallow the real one.
                self._inbox.append(_event(command))
        while due := self._early.pop(self._applied + 1, None):
            self._applied += 1
            self._inbox.append(_event(due))
            self._unpacked += weight([[due.payload]])

    async def _drive(self) -> Ending | None:
        """Runs until the run ends, or until its history should."""
        while True:
            if self._overfull():
                self._let_go()
            self._absorb()
            if not self._in_flight and self._should_roll():
                return None
            if self._needs_burst():
                if ending := await self._burst():
                    return ending
                self._absorb()
            started = self._start_steps()
            self._set_alarm()
            more = self._needs_burst() or self._can_start()
            if more and (started or self._task_bytes > TASK_BYTES or self._task_seconds > TASK_SECONDS):
                await workflow.sleep(timedelta(milliseconds=1), summary="checkpoint")
            elif more or self._inbox or (self._overfull() and not self._in_flight):
                continue
            else:
                self._stirred = False
                await workflow.wait_condition(lambda: self._stirred or bool(self._inbox))
            self._task_bytes, self._task_seconds = 0, 0.0

    def _absorb(self) -> None:
        inbox, self._inbox = self._inbox, []
        for event in inbox:
            self._parked, deadline = False, self._engine.state.deadline
            self._engine.apply(event)
            state = self._engine.state
            if isinstance(event, events.Cancelled) or deadline != state.deadline:
                for task, step in self._in_flight.items():
                    if state.cancelled or (step and state.steps[step].halted):
                        task.cancel()

    def _needs_burst(self) -> bool:
        if self._full():
            return False
        idle = not self._in_flight and not self._inbox and not self._engine.has_job(Lane.ACTIVITY)
        return self._engine.has_job(Lane.BURST) or self._unpacked > PACK_BYTES or (idle and not self._parked)

    async def _burst(self) -> Ending | None:
        before = snapshot.dump(self._engine.state)
        self._bursts += 1
        self._unpacked = 0
        call = BurstCall(self._run, self._bursts, before, bool(self._in_flight), self._applied)
        reply = await calls.burst(
            call, self._engine.next_node(Lane.BURST) or ("inputs" if self._bursts == 1 else "record")
        )
        self._engine = Engine(self._graphs, snapshot.load(snapshot.patched(before, reply.patch)))
        self._parked = reply.parked
        self._task_bytes += reply.weight
        self._task_seconds += reply.seconds
        if reply.parked:
            waits = [f"- `{key}` waits for {step.reason}" for key, step in list(self._engine.waiting.items())[:20]]
            workflow.set_current_details("\n".join(waits))
        return reply.ending

    def _can_start(self) -> bool:
        room = len(self._in_flight) < MAX_IN_FLIGHT and self._unpacked <= PACK_BYTES and not self._full()
        return room and not self._overfull() and self._engine.has_job(Lane.ACTIVITY)

    def _start_steps(self) -> bool:
        started = False
        while self._task_bytes <= TASK_BYTES and self._can_start():
            if isinstance(job := self._engine.take(Lane.ACTIVITY), jobs.RunStep):
                self._task_bytes += weight([*job.args.values(), job.approved, job.memo, job.given])
                node = self._engine.node_of(self._engine.state.steps[job.step])
                self._launch(calls.step(StepCall(self._run, job), node), job.step)
                started = True
        return started

    def _launch(self, work: Coroutine[Any, Any, StepReply | None], step: str | None = None) -> None:
        task = asyncio.create_task(work)
        self._in_flight[task] = step
        task.add_done_callback(self._landed)

    def _landed(self, task: asyncio.Task[StepReply | None]) -> None:
        step, self._stirred = self._in_flight.pop(task), True
        reply = None if task.cancelled() else task.result()
        if step is not None:
            self._unpacked += reply.weight if reply else 0
            # A step that was interrupted is called once more, to withdraw it or to learn that it had finished.
            self._inbox.append(events.Reported(step, reply.outcome if reply else jobs.Waiting(Reason.PAUSED)))

    def _set_alarm(self) -> None:
        """One timer serves all waits: it is set for the earliest."""
        moment, step = self._engine.next_deadline() or (None, None)
        if self._alarm and self._alarm[0] != moment:
            self._alarm[1].cancel()
            self._alarm = None
        if moment is not None and self._alarm is None:
            label = self._engine.state.steps[step].node if step else "settings.timeout"
            self._alarm = (moment, asyncio.create_task(self._ring(moment, label)))

    async def _ring(self, moment: float, label: str) -> None:
        await workflow.sleep(max(moment - workflow.time(), 0.001), summary=label)
        self._alarm = None
        self._inbox.append(events.TimePassed(max(moment, workflow.time())))

    def _should_roll(self) -> bool:
        info = workflow.info()
        long = info.get_current_history_length() > ROLL_EVENTS or info.get_current_history_size() > ROLL_BYTES
        due = long or info.is_continue_as_new_suggested()
        return due and self._unpacked <= PACK_BYTES and workflow.cancellation_reason() is None

    def _full(self) -> bool:
        """Whether the replies still to come could fill the history. Once they are in, it is continued as new."""
        info, pending = workflow.info(), len(self._in_flight)
        return pending > 0 and (
            info.get_current_history_length() + pending * _REPLY_EVENTS > FULL_EVENTS
            or info.get_current_history_size() + self._task_bytes + pending * _REPLY_BYTES > FULL_BYTES
        )

    def _overfull(self) -> bool:
        info = workflow.info()
        long = info.get_current_history_length() > LAST_EVENTS or info.get_current_history_size() > LAST_BYTES
        return long and workflow.cancellation_reason() is None

    def _let_go(self) -> None:
        """An attempt goes on without its activity, and the same call finds it running or recorded."""
        for task, step in list(self._in_flight.items()):
            if step is not None and not task.done():
                task.remove_done_callback(self._landed)
                del self._in_flight[task]
                self._inbox.append(events.Lost(step))

    def _continue_as_new(self) -> NoReturn:
        self._absorb()
        state = snapshot.dump(self._engine.state)
        workflow.continue_as_new(
            Start(self._run, self._plan, state, self._bursts, self._applied, [*self._early.values()])
        )


def _event(command: Command) -> events.Event:
    match command.kind:
        case "wake":
            return events.Woken(command.step)
        case "signal":
            return events.Signalled(command.name, command.payload)
        case "stop":
            return events.Stopped()
        case "pause" | "resume":
            return events.Paused(command.kind == "pause")
