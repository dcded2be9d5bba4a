"""A transaction on one run. It holds the run's row locked, so the events of a run are numbered without gaps, in
the order in which they commit, and whatever it reads of the run (a cancel, its budget) stays true until it ends."""

from collections.abc import Sequence
from uuid import UUID

from sqlalchemy import bindparam
from sqlmodel import col, select

from perdure.errors import NotFound
from perdure.graph.values import Json
from perdure.store.database import Session, as_json, driver_of
from perdure.store.tables import Outbox, Run, Step, now
from perdure.store.values import Values

CHANNEL = "perdure_runs"
"""A trigger sends a run's id here whenever its row changes, followed by " idle" if it is parked, paused or ended."""

_ADD_EVENTS = """
INSERT INTO events (run_id, workspace_id, id, type, step, node, data, at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
"""
_LOCK = (
    select(Run)
    .where(Run.id == bindparam("run"), Run.workspace_id == bindparam("workspace"))
    .with_for_update(key_share=True)
)


async def lock(session: Session, workspace: UUID, run_id: UUID) -> Run:
    """Another workspace's run is reported exactly like a missing one."""
    if (run := (await session.exec(_LOCK, params={"run": run_id, "workspace": workspace})).first()) is None:
        raise NotFound("run", run_id)
    return run


class Journal:
    def __init__(self, session: Session, run: Run, values: Values) -> None:
        self.session, self.run, self.values = session, run, values
        self.posted: set[UUID] = set()
        self._events: list[tuple[object, ...]] = []

    def log(self, type: str, step: str | None = None, node: str | None = None, **data: Json) -> int:
        """Adds an event, and gives its number."""
        run = self.run
        run.events += 1
        self._events.append((run.id, run.workspace_id, run.events, type, step, node, as_json(data or None), now()))
        return run.events

    def post(self, kind: str, body: Json = None, to: UUID | None = None) -> None:
        """Leaves a message for its workflow or another's. It is sent once this commits, and after any crash."""
        self.session.add(Outbox(run_id=to or self.run.id, workspace_id=self.run.workspace_id, kind=kind, body=body))
        self.posted.add(to or self.run.id)

    def command(self, kind: str, signal: str = "command", **body: Json) -> None:
        """Posts a signal that the workflow applies exactly once, in order."""
        self.run.commands += 1
        self.run.parked = False
        self.post(signal, {"seq": self.run.commands, "kind": kind, **body})

    async def step(self, step_id: str) -> Step | None:
        return await self.session.get(Step, (self.run.id, step_id))

    async def open_steps(self) -> Sequence[Step]:
        query = select(Step).where(Step.run_id == self.run.id, col(Step.finished_at).is_(None))
        return (await self.session.exec(query.order_by(col(Step.position)))).all()

    async def flush(self) -> None:
        if self._events:
            self.run.updated_at = now()
            await self.session.flush()
            await (await driver_of(self.session)).executemany(_ADD_EVENTS, self._events)
            self._events = []
        await self.values.flush(self.session)
