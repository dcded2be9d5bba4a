"""Finds what a step of a retried run can take over from the runs before it."""

import re
from uuid import UUID

from sqlmodel import col, select

from perdure.activities.frame import Frame
from perdure.store.database import Session
from perdure.store.tables import Step

_UNDOING = re.compile(r":undo\b")


async def predecessor(session: Session, frame: Frame, step_id: str, taken: set[str] | None = None) -> Step | None:
    """The earlier step with the same scope, node and inputs that either finished or may have had its effect.

    A step keeps its idempotency key from run to run, so the key identifies it: its newest row says what became of
    it, and no two steps of one run take the same key. One that was refused or undone is passed over.
    """
    lineage = frame.run.lineage
    if since := frame.run.redo.get(frame.job.step, {}).get("since"):
        ids = [str(run) for run in lineage]
        lineage = lineage[: ids.index(since) + 1] if since in ids else []
    if not lineage:
        return None
    runs = [frame.run.id, *lineage]
    alike = select(Step.run_id, Step.id, Step.idempotency_key, Step.position).where(
        col(Step.run_id).in_(runs), Step.fingerprint == frame.fingerprint()
    )
    rows = sorted(await session.exec(alike), key=lambda row: (runs.index(row[0]), row[3]))
    newest: dict[str | None, tuple[UUID, str]] = {}
    for run, its_id, key, _ in rows:
        if (run, its_id) != (frame.run.id, step_id):
            newest.setdefault(key, (run, its_id))
    free = [place for key, place in newest.items() if place[0] != frame.run.id and key not in (taken or ())]
    for run, its_id in sorted(free, key=lambda place: place[1] != step_id):
        earlier = await session.get_one(Step, (run, its_id))
        # An undo that finished undid an earlier effect, not the one that this run has had since.
        usable = not _UNDOING.search(step_id) if earlier.status == "completed" else earlier.maybe_done
        if usable and not await _undone(session, earlier):
            return earlier
    return None


async def _undone(session: Session, step: Step) -> bool:
    """Whether its own undo has run, or that of a step whose sub-graph it is in."""
    parts = step.id.split(".")
    around = [".".join(parts[:n]) for n in range(1, len(parts))]
    ids = [f"{key}:undo" for key in (step.id, *around, *(scope.rpartition(":")[0] for scope in around))]
    query = select(Step.id).where(Step.run_id == step.run_id, col(Step.id).in_(ids), Step.status == "completed")
    return any(not step.id.startswith(undo) for undo in await session.exec(query))
