"""Reads runs, their steps and their events."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import case, exists
from sqlalchemy.orm import defer
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from perdure.engine.state import Reason
from perdure.errors import NotFound
from perdure.services.access import Caller, KeyWatch
from perdure.services.platform import Platform
from perdure.store import ledger
from perdure.store.database import Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Event, Run, Step, now

FOR_A_PERSON = tuple(r.value for r in (Reason.APPROVAL, Reason.OUTCOME_UNKNOWN, Reason.BUDGET, Reason.CREDITS))
MAX_WAITS = 100

_SETTLE = timedelta(seconds=1)
_WAITS = (col(Step.finished_at).is_(None), col(Step.reason).is_not(None))
_ITS_WAITS = exists().where(col(Step.run_id) == Run.id, *_WAITS)
_STATUS = case(
    (col(Run.status).not_in(("queued", "running")), Run.status),
    (col(Run.paused), "paused"),
    (_ITS_WAITS.where(col(Run.parked) | col(Step.reason).in_(FOR_A_PERSON)), "waiting"),
    else_=Run.status,
)


def status_of(run: Run, waits: Sequence[Step]) -> str:
    """The status that users see. `_STATUS` says the same in SQL."""
    if run.status not in ("queued", "running"):
        return run.status
    if run.paused:
        return "paused"
    return "waiting" if any(run.parked or step.reason in FOR_A_PERSON for step in waits) else run.status


async def _owned(session: Session, workspace: UUID, run_id: UUID) -> Run:
    """Another workspace's run is reported exactly like a missing one."""
    if (run := await session.get(Run, run_id)) is None or run.workspace_id != workspace:
        raise NotFound("run", run_id)
    return run


async def get(platform: Platform, workspace: UUID, run_id: UUID) -> Run:
    async with platform.database.transaction() as session:
        return await _owned(session, workspace, run_id)


def started_by(run: UUID) -> SelectOfScalar[UUID]:
    """The runs that this one has started, and those that they have, if it is the first of them."""
    return select(Run.id).where(Run.family == run)


async def _waits(session: Session, run: Run) -> Sequence[Step]:
    """The steps that wait: those that wait for a person first, then the oldest."""
    if run.status != "running":
        return []
    bulky: list[Any] = [Step.inputs, Step.outputs, Step.outcome]
    theirs = col(Step.run_id).in_(started_by(run.id)) & col(Step.reason).in_(FOR_A_PERSON)
    whose = (col(Step.run_id) == run.id) | theirs if run.family == run.id else col(Step.run_id) == run.id
    query = select(Step).where(whose, *_WAITS).options(*map(defer, bulky))
    order = (col(Step.reason).not_in(FOR_A_PERSON), col(Step.position))
    return (await session.exec(query.order_by(*order).limit(MAX_WAITS))).all()


async def surroundings(platform: Platform, run: Run) -> tuple[Sequence[Step], UUID | None]:
    """The steps that a run waits for, and the run that retries it."""
    if run.status == "queued":
        return [], None
    async with platform.database.transaction() as session:
        if run.finished_at:
            return [], (await session.exec(select(Run.id).where(Run.retry_of == run.id))).first()
        return await _waits(session, run), None


async def cost_of(platform: Platform, run: Run) -> int:
    if run.family != run.id:
        return run.cost
    async with platform.database.transaction() as session:
        return (await ledger.family_sums(session, run))[1]


async def settled(platform: Platform, caller: Caller, run_id: UUID, seconds: float) -> Run:
    """The run once it has ended or waits for a person, or as it is after `seconds`.

    While other steps are still at work, a new wait is given a moment, so that approvals that open together are
    seen together.
    """
    loop = asyncio.get_running_loop()
    deadline, key = loop.time() + seconds, KeyWatch(platform.database, caller)
    with platform.notices.watch(run_id, only_idle=True) as change:
        while True:
            async with platform.database.transaction() as session:
                run = await _owned(session, caller.workspace, run_id)
                waits = await _waits(session, run) if seconds else []
            await key.check()
            asked = [step.since for step in waits if step.reason in FOR_A_PERSON and step.since]
            held = run.paused and run.status != "cancelled"
            if run.finished_at or held or (asked and (run.parked or now() - min(asked) > _SETTLE)):
                return run
            if (left := deadline - loop.time()) <= 0 or platform.notices.closing:
                return run
            await change.wait(left)


async def listing(
    platform: Platform, workspace: UUID, graph: str | None, status: str | None, paging: Paging
) -> Page[Run]:
    query = select(Run).where(Run.workspace_id == workspace)
    query = query.where(Run.graph == graph) if graph else query
    query = query.where(status == _STATUS) if status else query
    async with platform.database.transaction() as session:
        return await page(session, query, paging, Run.created_at, Run.id, descending=True)


async def steps(
    platform: Platform, workspace: UUID, run_id: UUID, node: str | None, status: str | None, paging: Paging
) -> Page[Step]:
    query = select(Step).where(Step.run_id == run_id)
    query = query.where(Step.node == node) if node else query
    query = query.where(Step.status == status) if status else query
    async with platform.database.transaction() as session:
        await _owned(session, workspace, run_id)
        return await page(session, query, paging, Step.position)


async def step(platform: Platform, workspace: UUID, run_id: UUID, step_id: str) -> Step:
    async with platform.database.transaction() as session:
        await _owned(session, workspace, run_id)
        if (found := await session.get(Step, (run_id, step_id))) is None:
            raise NotFound("step", step_id)
        return found


async def events(
    platform: Platform, workspace: UUID, run_id: UUID, after: int, limit: int
) -> tuple[Run, Sequence[Event]]:
    query = select(Event).where(Event.run_id == run_id, Event.id > after).order_by(col(Event.id)).limit(limit)
    async with platform.database.transaction() as session:
        return await _owned(session, workspace, run_id), (await session.exec(query)).all()


async def follow(platform: Platform, caller: Caller, run_id: UUID, after: int) -> AsyncGenerator[Sequence[Event], None]:
    """Each event after `after`, once and in order, until the run has ended or this process is stopping. An empty
    batch comes every second or so while nothing happens. Raises Unauthorized soon after the caller's key has ended."""
    key = KeyWatch(platform.database, caller)
    with platform.notices.watch(run_id) as change:
        while not platform.notices.closing:
            await key.check()
            run, batch = await events(platform, caller.workspace, run_id, after, 500)
            yield batch
            after = batch[-1].id if batch else after
            if after >= run.events:
                if run.finished_at:
                    return
                await change.wait()
