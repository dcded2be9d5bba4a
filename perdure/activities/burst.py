"""A burst: advances a copy of the engine through all that is pure, and records it in one transaction.

Temporal runs a local activity again if its workflow task is lost. The same call then gets the recorded reply; a
call that differs, because more had happened meanwhile, replaces the records.
"""

import asyncio
import hashlib
import time
from collections import Counter
from dataclasses import asdict, replace
from datetime import UTC, datetime

from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, delete, update

from perdure.activities import scopes
from perdure.activities.frame import Frame, Pending, RunView
from perdure.activities.pure import PureSteps
from perdure.blocks.failures import BlockError
from perdure.engine import events, jobs, snapshot
from perdure.engine.parcels import count, take, weight
from perdure.engine.scheduler import Engine
from perdure.engine.state import Fan, Note, State
from perdure.graph.plan import ROOT, Lane
from perdure.graph.values import Json
from perdure.services import records
from perdure.services.platform import Platform
from perdure.store import tables
from perdure.store.journal import Journal
from perdure.store.tables import now
from perdure.store.values import decode, encode
from perdure.workflows.messages import BurstCall, BurstReply, Ending
from perdure.workflows.payloads import adapter

MAX_JOBS = 3000
MAX_SECONDS = 0.25
MAX_STORED_BYTES = 8_000_000
MAX_LIST = 16
"""A longer list of parcels is stored, so that the state does not grow with the work."""
HEAVY_STATE_BYTES = 100_000

_CHANGING = ("reason", "since", "until", "outputs", "error", "progress", "finished_at")
_BLANK = dict.fromkeys((*_CHANGING, "inputs", "labels", "fingerprint", "idempotency_key", "reused_from"))
_NEW = insert(tables.Step)
_UPSERT = _NEW.on_conflict_do_update(
    index_elements=["run_id", "id"],
    set_={name: _NEW.excluded[name] for name in ("status", "burst", *_CHANGING)},
)


class Burst:
    def __init__(self, platform: Platform, run: RunView, call: BurstCall) -> None:
        self._platform, self._run, self._call = platform, run, call
        self._values = platform.values(run.workspace, run.id)
        self._engine = Engine(run.program.graphs, snapshot.load(call.state))
        self._rows: dict[str, dict[str, Json]] = {}
        self._log: list[tuple[str, dict[str, Json], dict[str, Json]]] = []
        self._ran: Counter[str] = Counter()
        self._warnings: list[Note] = []
        self._pure = PureSteps(platform, run, self._values, call.number)
        self._end: tuple[jobs.CloseScope, events.Closed] | None = None

    async def run(self) -> BurstReply:
        engine, began = self._engine, time.monotonic()
        before = {key: _progress(step.fan) for key, step in engine.state.steps.items() if step.fan}
        breath = began
        for _ in range(MAX_JOBS):
            if (job := engine.take(Lane.BURST)) is None:
                break
            engine.apply(await self._do(job))
            if (
                (moment := time.monotonic()) - began > MAX_SECONDS
                or self._values.stored_bytes > MAX_STORED_BYTES
                or self._values.bulky
            ):
                break
            if moment - breath > 0.005:
                await asyncio.sleep(0)
                breath = moment
        self._pack(engine.state)
        idle = not (self._call.busy or engine.has_job(Lane.BURST) or engine.has_job(Lane.ACTIVITY))
        reply = BurstReply(
            ran=dict(self._ran.most_common(50)),
            patch={} if self._end else snapshot.difference(self._call.state, snapshot.dump(engine.state)),
            parked=idle,
        )
        reply = replace(
            reply, weight=len(to_json(reply.patch)) + 1000, seconds=round(time.monotonic() - began, 3) + 0.01
        )
        async with self._platform.journal(self._run.workspace, self._run.id) as journal:
            return await self._commit(journal, reply, before)

    async def _do(self, job: jobs.Job) -> events.Event:
        match job:
            case jobs.RunStep():
                return events.Reported(job.step, await self._step(Frame(self._run, job, self._values)))
            case jobs.OpenScope():
                return await scopes.open_scope(self._run, job, self._values)
            case jobs.RecallUndo():
                return await scopes.recall(job, self._values)
            case jobs.CloseScope():
                closed = await scopes.close_scope(self._run, job, self._values)
                if job.scope == ROOT and (job.failure or not closed.failure or self._engine.state.cancelled):
                    self._end = (job, closed)
                return closed

    async def _step(self, frame: Frame) -> jobs.Outcome:
        job = frame.job
        row = self._row(job.step, job.scope, job.place, job.node, frame.node.block)
        row["progress"] = job.fan and _progress(job.fan)
        if job.halted:
            if job.fan and job.fan.started and frame.node.undo:
                message = "It was stopped midway, so its own undo did not run. Give the steps inside it an undo."
                self._warnings.append(Note("not-undone", message, job.node))
            self._ended(row, "cancelled")
            return jobs.Withdrawn("stopped")
        outcome: jobs.Outcome
        try:
            result = await self._pure.result(frame, row)
            if not isinstance(result, list):
                return self._suspended(frame, row, result)
            outcome, row["outputs"] = await frame.aside(frame.done, result)
            self._ended(row, "completed")
            if job.fan and job.fan.failed and not frame.is_wired("failures"):
                message = f'{job.fan.failed:,} of {job.fan.total:,} items failed. Wire "failures" to see which.'
                self._warnings.append(Note("failed-items", message, job.node))
        except BlockError as error:
            outcome = frame.failed(error)
            row["error"] = asdict(outcome.error)
            self._ended(row, "failed", error=row["error"])
        row["inputs"] = row["inputs"] or await frame.aside(frame.recorded_inputs)
        self._ran[job.node] += 1
        return outcome

    def _suspended(self, frame: Frame, row: dict[str, Json], outcome: Pending) -> jobs.Outcome:
        row["inputs"] = frame.recorded_inputs()
        if not isinstance(outcome, jobs.Waiting):
            row.update(status="running", progress=_progress(outcome.fan) if isinstance(outcome, jobs.Spawned) else None)
            self._log.append(("step.started", row, {}))
        else:
            until = None if outcome.deadline is None else datetime.fromtimestamp(outcome.deadline, UTC)
            row.update(status="waiting", reason=outcome.reason.value, since=now(), until=until)
            named = {"signal": outcome.signal} if outcome.signal else {}
            self._log.append(("step.waiting", row, {"reason": outcome.reason.value, **named}))
        return outcome

    def _row(self, step: str, scope: str, place: str, node: str, block: str) -> dict[str, Json]:
        run = self._run
        if row := self._rows.get(step):
            row.update(reason=None, since=None, until=None)
            return row
        row = self._rows[step] = {**_BLANK, "run_id": run.id, "workspace_id": run.workspace, "burst": self._call.number}
        row.update(id=step, scope=scope, place=place, node=node, block=block, attempts=1, started_at=now())
        return row

    def _ended(self, row: dict[str, Json], status: str, **data: Json) -> None:
        row["status"], row["finished_at"] = status, now()
        self._log.append((f"step.{status}", row, data))

    def _pack(self, state: State) -> None:
        lists = [parcels for parcels in state.parcel_lists() if parcels]
        for parcels in lists:
            if len(parcels) > MAX_LIST:
                # Leaving the stored ones as they are keeps chains of references short.
                kept = next((index for index, parcel in enumerate(parcels) if parcel.ref is None), 0)
                kept = 0 if kept >= MAX_LIST // 2 else kept
                parcels[kept:] = self._values.pack(parcels[kept:])
        if weight(lists) > HEAVY_STATE_BYTES:
            # In shared chunks, whose one name compresses to nothing however many lists refer to it.
            heavy = [parcels for parcels in lists if weight([parcels]) > 100 * len(parcels)]
            stored = self._values.pack([parcel for parcels in heavy for parcel in parcels])
            for parcels in heavy:
                parcels[:] = take(stored, count(parcels))

    async def _commit(self, journal: Journal, reply: BurstReply, progress: dict[str, Json]) -> BurstReply:
        run, session, number = journal.run, journal.session, self._call.number
        digest = hashlib.sha256(to_json([self._call.state, self._call.busy])).hexdigest()
        if number <= run.bursts and (earlier := await session.get(tables.Burst, (run.id, number))):
            if earlier.digest == digest:
                return adapter(BurstReply).validate_json(earlier.reply)
            if run.finished_at is None:
                session.expunge(earlier)
                await self._discard(journal)
        if run.finished_at:
            return BurstReply(ending=_ending(run))
        if run.status == "queued":
            run.status = "running"
            journal.log("run.started")
        await self._write_steps(journal, progress)
        for warning in self._warnings:
            records.warn(journal, warning)
        await self._values.flush(session)
        run.bursts, run.parked = number, reply.parked and run.commands == self._call.commands
        if self._end:
            await self._close(journal, *self._end)
            return replace(reply, ending=_ending(run))
        stored = adapter(BurstReply).dump_json(reply, exclude_defaults=True)
        session.add(
            tables.Burst(run_id=run.id, number=number, workspace_id=run.workspace_id, digest=digest, reply=stored)
        )
        return reply

    async def _discard(self, journal: Journal) -> None:
        run, number = journal.run.id, self._call.number
        steps, bursts = tables.Step, tables.Burst
        await journal.session.exec(delete(steps).where(col(steps.run_id) == run, col(steps.burst) >= number))
        await journal.session.exec(delete(bursts).where(col(bursts.run_id) == run, col(bursts.number) >= number))
        journal.log("run.recomputed")

    async def _write_steps(self, journal: Journal, before: dict[str, Json]) -> None:
        if self._end:
            nodes = self._run.program.plan.graphs[ROOT].nodes
            for name in self._end[0].skipped:
                row = self._row(f"{name}:0", ROOT, "", name, nodes[name].block)
                row["attempts"] = 0
                self._ended(row, "skipped")
        for kind, row, data in self._log:
            row.setdefault("position", journal.log(kind, row["id"], row["node"], **data))
        for key, step in self._engine.state.steps.items():
            if step.fan and step.fan.items is not None and (counts := _progress(step.fan)) != before.get(key):
                journal.log("step.progress", key, step.node, **counts)
                if key in self._rows:
                    self._rows[key]["progress"] = counts
                else:
                    its_row = (col(tables.Step.run_id) == self._run.id, col(tables.Step.id) == key)
                    await journal.session.exec(update(tables.Step).where(*its_row).values(progress=counts))
        if self._rows:
            await (await journal.session.connection()).execute(_UPSERT, list(self._rows.values()))

    async def _close(self, journal: Journal, job: jobs.CloseScope, closed: events.Closed) -> None:
        run, state = journal.run, self._engine.state
        run.outputs, run.skipped = encode(closed.result[0]) if closed.result else [{}], job.skipped
        for warning in state.warnings:
            records.warn(journal, warning)
        status = "cancelled" if state.cancelled else "failed" if job.failure else "completed"
        errors = sorted(state.errors, key=lambda error: error != job.failure)
        await records.close(journal, status, errors, tidy=status != "completed" or run.status == "cancelled")


def _progress(fan: Fan) -> dict[str, int]:
    return {"total": fan.total, "done": fan.done, "failed": fan.failed}


def _ending(run: tables.Run) -> Ending:
    outputs = decode(run.outputs).value if run.outputs else None
    ending: Ending = adapter(Ending).validate_python({"status": run.status, "outputs": outputs})
    return replace(ending, errors=[Note(**error) for error in run.errors[:1]])
