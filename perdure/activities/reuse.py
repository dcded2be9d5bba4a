"""Finds what a step of a retried run can take over from the runs before it."""

import re
from collections.abc import Collection
from typing import Any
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
    if since := frame.redo.get("since"):
        return lineage[: lineage.index(UUID(since)) + 1] if UUID(since) in lineage else []
    return lineage


async def predecessor(
    session: Session, frame: Frame, step_id: str, taken: Collection[str] = (), burst: int = 0
) -> Step | None:
    """The earlier step with the same scope, node and inputs that either finished or may have had its effect.

    A step keeps its idempotency key from run to run, so the key identifies it: its newest row says what became of
    it, and no two steps of one run take the same key. One that was refused or undone is passed over. A burst gives
    the keys that it has `taken` so far, and its number, since rows from there on are those that it replaces.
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
                (col(later.run_id) != frame.run.id) | col(later.burst).is_(None) | (col(later.burst) < burst),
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


async def same_call(session: Session, frame: Frame, identity: str) -> Step | None:
    """The earlier call with this identity. Failing that, one with this id that went wrong and has been mended."""
    alike, in_place = Step.fingerprint == identity, Step.id == frame.job.step
    troubled = (Step.status != "completed") | (col(Step.progress)["failed"].as_integer() > 0)
    searches: list[tuple[UUID, tuple[Any, ...]]] = [
        (run, match) for run in frame.run.lineage for match in ((alike, in_place), (alike,))
    ]
    searches.append((frame.run.lineage[0], (in_place, Step.place == frame.job.place, troubled)))
    for run, match in searches:
        if earlier := (await session.exec(select(Step).where(Step.run_id == run, *match).limit(1))).first():
            return earlier
    return None


def label(item: Json) -> str:
    """What an item of a fan-out is known by, wherever it stands in the list. Equal items are interchangeable."""
    return digest(item)[:16]


def relabel(items: list[Json], earlier: list[Json], known: dict[str, str]) -> list[str]:
    """An item that no earlier run has seen, standing where one has gone, is that one mended and takes its label.

    `known` has the label of every item that the runs before have seen, and gains the new ones.
    """
    now, before = list(map(label, items)), list(map(label, earlier))
    gone = set(before).difference(now)
    for name in before:
        known.setdefault(name, name)
    for index, name in enumerate(now):
        mended = index < len(before) and before[index] in gone
        known.setdefault(name, known[before[index]] if mended else name)
    return [known[name] for name in now]


async def _undone(session: Session, run: UUID, step: str) -> bool:
    """Whether its own undo has run, or that of a step whose sub-graph it is in."""
    parts = step.split(".")
    around = [".".join(parts[:n]) for n in range(1, len(parts))]
    ids = [f"{key}:undo" for key in (step, *around, *(scope.rpartition(":")[0] for scope in around))]
    query = select(Step.id).where(Step.run_id == run, col(Step.id).in_(ids), Step.status == "completed")
    return any(not step.startswith(undo) for undo in await session.exec(query))
