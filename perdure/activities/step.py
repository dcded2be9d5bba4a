"""One attempt of a step that runs as an activity of its own.

Before the block runs, one transaction claims the attempt and holds its credits. Afterwards, one transaction records
its result, charge and event. Whatever finds a claim that is not its own knows that an attempt was cut short.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from perdure.activities import asking, rehearsal, reuse
from perdure.activities.billing import Bill
from perdure.activities.frame import Frame
from perdure.activities.outcomes import Again, Outcomes, Verdict
from perdure.activities.streaming import Streamer
from perdure.blocks.context import WorldError
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.runner import Attempt, Yields
from perdure.blocks.waits import Suspension
from perdure.engine import jobs
from perdure.engine.state import Reason
from perdure.errors import Unavailable
from perdure.services import audit, records, runs
from perdure.services.credentials import lending, limits, needs, oauth
from perdure.services.platform import Platform
from perdure.store import ledger
from perdure.store.journal import Journal
from perdure.store.tables import Step
from perdure.store.values import decode
from perdure.workflows.payloads import adapter

MAX_INTERRUPTIONS = 25
RECORD_PATIENCE = 3600
"""How long a result is kept in memory while the database is away. Giving up means paying for it again."""
QUEUE_PATIENCE = 20
CREDIT_RECHECK = 600
RESERVE_RECHECK = 60


_SUPERSEDED = Again("superseded", "Another attempt has taken over.", 0.1)


class StepRun:
    def __init__(self, platform: Platform, frame: Frame, queue: Callable[[str], asyncio.Lock]) -> None:
        self._platform, self._frame, self._job, self._queue = platform, frame, frame.job, queue
        self._id = frame.job.step + records.GATE * frame.job.gate
        self._claim = secrets.token_hex(8)
        self._attempt: Attempt | None = None
        self._bill: Bill | None = None
        self._loan: lending.Loan | None = None
        self._streamer: Streamer | None = None
        self._rehearsed: Bill | None = None
        self._outcomes = Outcomes(frame)
        self._fallback = 0
        self._seconds = 0.0
        self.cancelling = False

    async def run(self) -> Verdict:
        try:
            return await self._run()
        except asyncio.CancelledError:
            if not self.cancelling:  # The worker is stopping: leave the claim, as a crash would.
                raise
            return await self._write(self._cut_short)

    async def outlasts_deadline(self) -> bool:
        """Only a person's cancel cuts off a `once` effect. The run's deadline waits to learn its outcome."""
        if self._attempt is None or self._attempt.effect != "once":
            return False
        return (await runs.get(self._platform, self._frame.run.workspace, self._frame.run.id)).status != "cancelled"

    async def _run(self) -> Verdict:
        frame = self._frame
        try:
            attempt = self._attempt = await frame.prepare()
            if self._job.gate or self._job.halted or attempt.effect == "pure":
                return await self._write(self._admitted(self._ask))
            if frame.run.dry:
                self._rehearsed = Bill(frame, attempt, self._id, self._claim)
                await self._rehearsed.estimate()
                if (imitation := await rehearsal.imitation(frame, attempt)) is None:
                    return await self._write(self._admitted(self._rehearse))
                chosen = imitation
            else:
                chosen = await self._with_fallback(attempt)
            self._attempt = chosen
            if chosen.provider and (name := needs.needed(frame.node, chosen.provider, attempt.provider)):
                run = frame.run
                self._loan = await lending.for_step(self._platform, run.workspace, run.id, name, chosen.provider)
                chosen.sign_in(self._loan.credential)
            self._bill = Bill(frame, chosen, self._id, self._claim)
            await self._bill.estimate()
        except BlockError as error:
            unfit = error

            async def fail(journal: Journal, row: Step) -> Verdict:
                if type(unfit) is TryAgain:
                    return self._outcomes.failed_attempt(journal, row, unfit, wrote=False)
                return self._outcomes.fall_back(journal, row, unfit)

            return await self._write(self._admitted(fail))
        if verdict := await self._begin_in_turn():
            return verdict
        result = await self._result(chosen)
        # A cancel must not come between an effect and its record.
        recording = asyncio.ensure_future(self._recording(result))
        try:
            return await asyncio.shield(recording)
        except asyncio.CancelledError:
            return await recording

    async def _with_fallback(self, attempt: Attempt) -> Attempt:
        frame = self._frame
        self._outcomes.fallbacks = frame.block.fallbacks(frame.inputs or {})
        if self._outcomes.fallbacks:
            async with self._platform.database.transaction() as session:
                row = await session.get(Step, (frame.run.id, self._id))
            self._fallback = row.fallbacks if row else 0
        return await frame.attempt(self._outcomes.fallbacks[self._fallback - 1]) if self._fallback else attempt

    async def _recording(self, result: Yields | BlockError | Suspension) -> Verdict:
        if self._streamer:
            await self._streamer.stopped()
        return await self._write(lambda journal, row: self._record(journal, row, result))

    async def _result(self, attempt: Attempt) -> Yields | BlockError | Suspension:
        began = time.monotonic()
        try:
            yields = await attempt.run(self._frame.node.timeout)
            return rehearsal.imitated(self._frame, yields) if self._rehearsed else yields
        except Suspension as suspension:
            return suspension
        except WorldError:
            if attempt.ctx._restartable:
                await self._transact(self._step_back)
            raise
        except BlockError as error:
            if type(error) is BlockError and error.code == "http-401" and self._loan and self._loan.row.kind == "oauth":
                await oauth.distrust(self._platform, self._loan.row, self._loan.credential.api_key)
                return TryAgain(error.message, code=error.code)
            return error
        finally:
            self._seconds = time.monotonic() - began
            if self._streamer:
                self._streamer.stop()

    async def _write(self, change: Callable[[Journal, Step], Awaitable[Verdict | None]]) -> Verdict:
        verdict = await self._transact(change)
        assert verdict is not None
        return verdict

    async def _transact(self, change: Callable[[Journal, Step], Awaitable[Verdict | None]]) -> Verdict | None:
        deadline, run = time.monotonic() + RECORD_PATIENCE, self._frame.run
        while True:
            try:
                async with self._platform.journal(run.workspace, run.id) as journal:
                    row = await journal.step(self._id) or self._new_row(journal)
                    verdict = await change(journal, row)
                    if verdict is not None and not isinstance(verdict, Again):
                        row.outcome = adapter(jobs.Outcome).dump_python(verdict, mode="json", exclude_defaults=True)
                        row.outcome_call = self._job.call
                    await self._frame.values.flush(journal.session)
                    return verdict
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.25)

    def _new_row(self, journal: Journal) -> Step:
        frame, job = self._frame, self._job
        row = Step(
            run_id=frame.run.id,
            id=self._id,
            workspace_id=frame.run.workspace,
            position=journal.log("step.started", self._id, job.node),
            scope=job.scope,
            place=job.place,
            node=job.node,
            block="human.approve" if job.gate else frame.node.block,
            inputs=frame.recorded_inputs(),
        )
        journal.session.add(row)
        return row

    def _recorded(self, row: Step) -> jobs.Outcome | None:
        """What the workflow was told of this call, or of the step's end."""
        if row.outcome is None or not (row.finished_at or row.outcome_call == self._job.call):
            return None
        outcome: jobs.Outcome = adapter(jobs.Outcome).validate_python(row.outcome)
        # The end of its run can finish a step whose last word was a wait.
        return jobs.Withdrawn("stopped") if row.finished_at and isinstance(outcome, jobs.Waiting) else outcome

    # Before the block runs

    def _admitted(
        self, change: Callable[[Journal, Step], Awaitable[Verdict | None]]
    ) -> Callable[[Journal, Step], Awaitable[Verdict | None]]:
        async def admitted(journal: Journal, row: Step) -> Verdict | None:
            return await self._settled(journal, row) or await change(journal, row)

        return admitted

    async def _settled(self, journal: Journal, row: Step) -> Verdict | None:
        """The step's outcome, if the record already decides it."""
        frame, run = self._frame, journal.run
        if outcome := self._recorded(row):
            return outcome
        if row.outcome_call > self._job.call:
            return _SUPERSEDED
        if row.claim not in (None, self._claim):
            row.claim, row.maybe_done, row.interruptions = None, True, row.interruptions + 1
            await ledger.settle_orphans(journal.session, run, row.id)
        action = row.resolution and row.resolution["action"]
        if action == "done" and not row.finished_at:
            return await self._outcomes.finish(
                journal, row, await journal.values.value(decode(row.resolution["yields"]))
            )
        if run.status == "cancelled" or run.finished_at or self._job.halted:
            return await self._outcomes.withdraw(journal, row)
        if action == "fail":
            return self._outcomes.fail(
                journal, row, BlockError(f"{row.resolution['by']} marked the step as failed.", code="marked-failed")
            )
        if row.fingerprint is None and self._attempt:
            earlier = await reuse.predecessor(journal.session, frame, row.id)
            row.fingerprint, row.effect = frame.fingerprint(), "pure" if self._job.gate else self._attempt.effect
            row.idempotency_key = earlier.idempotency_key if earlier else frame.key
            if earlier and earlier.status == "completed":
                row.reused_from = earlier.run_id
                values = self._platform.values(earlier.workspace_id, earlier.run_id, journal.session)
                return await self._outcomes.finish(journal, row, await frame.yields_of(earlier.outputs, values))
            row.maybe_done = earlier is not None
        if row.maybe_done and row.effect == "once":
            return self._outcomes.wait(journal, row, Reason.OUTCOME_UNKNOWN)
        if row.interruptions >= MAX_INTERRUPTIONS:
            message = f"The step was cut short {MAX_INTERRUPTIONS} times. It may be what crashes the worker."
            return self._outcomes.fail(journal, row, BlockError(message, code="interrupted"))
        return None

    async def _begin_in_turn(self) -> Verdict | None:
        begin, deadline = self._admitted(self._begin), time.monotonic() + QUEUE_PATIENCE
        verdict = await self._transact(begin)
        while (queue := _queue_of(verdict)) and time.monotonic() < deadline:
            async with self._queue(queue):  # Of the steps that wait for the same thing, only the first asks.
                while _queue_of(verdict := await self._transact(begin)) == queue and time.monotonic() < deadline:
                    await asyncio.sleep(0.05)
        return verdict

    async def _begin(self, journal: Journal, row: Step) -> Verdict | None:
        run, bill = journal.run, self._bill
        assert self._attempt is not None
        assert bill is not None
        self._attempt.ctx.idempotency_key = str(row.idempotency_key)
        if row.claim == self._claim:  # This transaction had committed, although its connection broke.
            return None
        if run.paused:
            return jobs.Waiting(Reason.PAUSED, memo=self._job.memo)
        if row.fallbacks != self._fallback:
            return _SUPERSEDED
        row.credential = None
        limited = self._loan.row if self._loan and self._loan.row.limits else None
        if limited and not await limits.admit(journal.session, limited, row):
            return Again("busy", f'The credential "{limited.name}" is at its limit.', 1, limits.key_of(limited))
        try:
            refusal = await bill.hold(journal, row)
        except BlockError as error:
            return self._outcomes.fail(journal, row, error)
        if refusal and limited:
            await limits.give_back(journal.session, limited)
        if refusal is ledger.Refusal.BUSY:
            return Again("busy", "Other steps hold the credits that this one needs.", 1, str(run.id))
        if refusal:
            # A grant or a price commits before it wakes anyone, and a reserve is freed unannounced.
            deadline = time.time() + (RESERVE_RECHECK if bill.kept else CREDIT_RECHECK)
            return self._outcomes.wait(journal, row, Reason(refusal.value), deadline, needs=bill.bound / ledger.MICROS)
        if not await self._frame.claim(journal, row):
            await bill.waive(journal)
            return _SUPERSEDED
        records.stir(row)
        row.claim, row.attempts, run.parked = self._claim, row.attempts + 1, False
        self._streamer = Streamer(self._platform, self._frame, row.attempts, self._attempt.redactor)
        self._attempt.ctx._listener = self._streamer.hear
        if self._rehearsed:
            await self._rehearsed.quote(journal, row)
        if self._loan:
            used, by = self._loan.row, audit.on_behalf(run.workspace_id, run.started_by)
            audit.record(
                journal.session, by, "credential.used", used.name, run=run.id, step=row.id, holder=used.holder or None
            )
        return None

    async def _rehearse(self, journal: Journal, row: Step) -> Verdict:
        assert self._attempt is not None
        assert self._rehearsed is not None
        await self._rehearsed.quote(journal, row)
        sample = rehearsal.pinned(self._frame)
        return await self._outcomes.finish(
            journal, row, rehearsal.sampled(self._frame, self._attempt) if sample is None else sample
        )

    async def _ask(self, journal: Journal, row: Step) -> Verdict:
        assert self._attempt is not None
        row.attempts = 1
        try:
            answer = await asking.ask(journal, row, self._frame, self._attempt)
        except BlockError as error:
            return self._outcomes.fail(journal, row, error)
        return answer if isinstance(answer, jobs.Waiting) else await self._outcomes.finish(journal, row, answer)

    # After it

    async def _record(self, journal: Journal, row: Step, result: Yields | BlockError | Suspension) -> Verdict:
        assert self._bill is not None
        await self._bill.settle(journal, result, self._seconds)
        if row.claim == self._claim:
            self._bill.count_tokens(row)
            if self._streamer:
                self._streamer.write_rest(journal)
        if isinstance(result, list) and row.status not in ("completed", "failed"):
            if row.claim != self._claim:  # It was given up on, but its result is the truth.
                journal.command("wake", step=self._job.step)
            return await self._outcomes.finish(journal, row, result)
        if row.claim != self._claim:
            return (row.finished_at and self._recorded(row)) or _SUPERSEDED
        row.claim = None
        if isinstance(result, Suspension):
            try:
                outcome = self._frame.suspended(result)
            except BlockError as error:
                return self._outcomes.fail(journal, row, error)
            row.failures = 0  # It has made progress.
            row.begun |= bool(self._attempt and self._attempt.may_have_acted)
            if isinstance(outcome, jobs.Waiting):
                until = datetime.fromtimestamp(outcome.deadline or 0, UTC) if outcome.reason is Reason.TIMER else None
                records.wait(journal, row, outcome.reason, until)
            return outcome
        assert isinstance(result, BlockError)
        return self._outcomes.failed_attempt(journal, row, result, wrote=bool(self._attempt and self._attempt.wrote))

    async def _step_back(self, journal: Journal, row: Step) -> None:
        """An outage must not leave its claim, which the next attempt would count as a crash."""
        if row.claim == self._claim and self._bill:
            await self._bill.waive(journal)
            row.claim, row.attempts = None, row.attempts - 1

    async def _cut_short(self, journal: Journal, row: Step) -> Verdict:
        if self._bill:
            await self._bill.drop(journal)
        if row.claim == self._claim and self._attempt:
            row.claim = None
            row.maybe_done |= self._attempt.may_have_acted
        return self._recorded(row) or await self._outcomes.withdraw(journal, row)


def _queue_of(verdict: Verdict | None) -> str | None:
    return verdict.queue if isinstance(verdict, Again) else None
