"""Finds what a step of a retried run can take over from the runs before it."""

import re
from collections import deque
from collections.abc import Collection
from uuid import UUID

from sqlalchemy import exists
from sqlalchemy.orm import aliased
from sqlmodel import col, select

from perdure.activities.frame import Frame
from perdure.graph.values import Json, digest
from perdure.store.database import Session
from perdure.store.tables import Step

_UNDOING = re.compile(r":undo\b")


def _lineage(frame: Frame) -> list[UUID]:
    """The runs to look in, newest first. A step that a retry chose to run afresh forgets those before that retry."""
    lineage = frame.run.lineage
    if since := frame.run.redo.get(frame.job.step, {}).get("since"):
        return lineage[: lineage.index(UUID(since)) + 1] if UUID(since) in lineage else []
    return lineage


async def predecessor(session: Session, frame: Frame, step_id: str, taken: Collection[str] = ()) -> Step | None:
    """The earlier step with the same scope, node and inputs that either finished or may have had its effect.

    A step keeps its idempotency key from run to run, so the key identifies it: its newest row says what became of
    it, and no two steps of one run take the same key. One that was refused or undone is passed over.
    """
    if not (lineage := _lineage(frame)):
        return None
    later, fingerprint = aliased(Step), frame.fingerprint()
    # An undo that finished undid an earlier effect, not the one that this run has had since.
    finished = col(Step.status) == "completed"
    usable = (~finished & col(Step.maybe_done)) if _UNDOING.search(step_id) else (finished | col(Step.maybe_done))
    for in_place in (True, False):
        for age, run in enumerate(lineage):
            superseded = exists().where(
                col(later.run_id).in_([frame.run.id, *lineage[:age]]),
                col(later.fingerprint) == fingerprint,
                col(later.idempotency_key) == Step.idempotency_key,
            )
            query = select(Step.id, Step.idempotency_key).where(
                Step.run_id == run, Step.fingerprint == fingerprint, usable, ~superseded
            )
            for its_id, key in await session.exec(
                query.where(Step.id == step_id) if in_place else query.order_by(col(Step.position))
            ):
                if key not in taken and not await _undone(session, run, its_id):
                    return await session.get_one(Step, (run, its_id))
    return None


async def same_call(session: Session, frame: Frame) -> Step | None:
    """The earlier step that ran this node's sub-graph: the one with these inputs, or else the one with this id."""
    alike, in_place = Step.fingerprint == frame.fingerprint(), Step.id == frame.job.step
    for run in frame.run.lineage:
        for match in ((alike, in_place), (alike,), (in_place, col(Step.progress).is_not(None))):
            if earlier := (await session.exec(select(Step).where(Step.run_id == run, *match).limit(1))).first():
                return earlier
    return None


def relabel(items: list[Json], earlier: list[Json], labels: list[str], new: str) -> list[str]:
    """Gives each item the label of an equal earlier one, wherever that stood. An item that has changed takes over
    the label at its index if that is free, and otherwise gets one that starts with `new`."""
    alike: dict[str, deque[int]] = {}
    for index, item in enumerate(earlier):
        alike.setdefault(digest(item), deque()).append(index)
    matches = [equal.popleft() if (equal := alike.get(digest(item))) else None for item in items]
    free = set(range(len(earlier))).difference(matches)
    return [
        labels[match] if match is not None else labels[index] if index in free else f"{new}-{index}"
        for index, match in enumerate(matches)
    ]


async def _undone(session: Session, run: UUID, step: str) -> bool:
    """Whether its own undo has run, or that of a step whose sub-graph it is in."""
    parts = step.split(".")
    around = [".".join(parts[:n]) for n in range(1, len(parts))]
    ids = [f"{key}:undo" for key in (step, *around, *(scope.rpartition(":")[0] for scope in around))]
    query = select(Step.id).where(Step.run_id == run, col(Step.id).in_(ids), Step.status == "completed")
    return any(not step.startswith(undo) for undo in await session.exec(query))
