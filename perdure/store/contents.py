"""The bytes of files, in PostgreSQL or S3, and the quota on them.

Whoever changes a workspace's contents or paths takes `lock` first. An object in S3 is always named by a committed
row, of a stray or of a content, and a content's row commits only after its object is whole. So a crash leaves at
most a stray, which the sweep deletes.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, cast
from uuid import UUID

from sqlalchemy import delete, exists, func, update
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.errors import Conflict, Invalid, Unavailable
from perdure.graph.inputs import MAX_FILE_BYTES
from perdure.settings import FileSettings
from perdure.store import blobs
from perdure.store.database import Database, Session, lock_name
from perdure.store.objects import Objects
from perdure.store.tables import Content, FileQuota, FileUse, NamedFile, Run, Stray

UPLOAD_PATIENCE = timedelta(minutes=15)

_NAMED = exists().where(col(NamedFile.workspace_id) == Content.workspace_id, col(NamedFile.ref) == Content.ref)
IN_USE = exists().where(
    col(FileUse.workspace_id) == Content.workspace_id,
    col(FileUse.ref) == Content.ref,
    ~exists().where(col(Run.id) == FileUse.run_id, col(Run.finished_at).is_not(None)),
)


@dataclass(frozen=True)
class Staged:
    """Content that a transaction can add without waiting for S3."""

    ref: str
    size: int
    content: bytes | None = field(default=None, repr=False)
    location: str | None = None


@dataclass(frozen=True)
class Usage:
    size: int
    count: int
    max_size: int
    max_count: int


class Contents:
    def __init__(self, database: Database, settings: FileSettings) -> None:
        self._database, self._settings, self._objects = database, settings, Objects(settings.s3)

    async def read(self, workspace: UUID, ref: str) -> bytes | None:
        if not is_ref(ref):
            return None
        async with self._database.transaction() as session:
            if (row := await session.get(Content, (workspace, ref))) is None:
                return await blobs.get(session, workspace, ref)
        return await self._objects.get(row.location, ref) if row.location else row.content

    async def stage(self, workspace: UUID, content: bytes, replacing: str | None = None) -> Staged:
        """Call it outside any transaction."""
        if (size := len(content)) > MAX_FILE_BYTES:
            raise Invalid(f"A file may have at most {MAX_FILE_BYTES // 10**6} MB. Split it.", code="too-large")
        ref = await asyncio.to_thread(lambda: hashlib.sha256(content).hexdigest())
        if not (s3 := self._settings.s3) or not self._settings.to_s3:
            return Staged(ref, size, content)
        # No key is used twice, so deleting an old object can never take a new one.
        location = f"{s3.bucket}/{workspace}/{ref}-{secrets.token_hex(8)}"
        async with self._database.transaction() as session:
            if await size_of(session, workspace, ref) is not None:
                return Staged(ref, size)
            old = await session.get(NamedFile, (workspace, replacing)) if replacing else None
            usage, growth = await self.usage(session, workspace), size - (old.size if old else 0)
            if growth > 0 and usage.size + growth > usage.max_size:
                raise _full(f"{usage.max_size:,} bytes")
            due = func.now() + UPLOAD_PATIENCE
            await session.exec(insert(Stray).values(location=location, workspace_id=workspace, due=due))
        await self._objects.put(location, content)
        return Staged(ref, size, location=location)

    @asynccontextmanager
    async def within_quota(self, session: Session, workspace: UUID) -> AsyncIterator[None]:
        """Refuses the changes made inside if they take more of what the workspace has too much of."""
        await lock(session, workspace)
        before = await self.usage(session, workspace)
        yield
        await collect(session, workspace)
        after = await self.usage(session, workspace)
        if after.size > max(before.size, after.max_size):
            raise _full(f"{after.max_size:,} bytes")
        if after.count > max(before.count, after.max_count):
            raise _full(f"{after.max_count:,} files")

    async def usage(self, session: Session, workspace: UUID) -> Usage:
        """Equal contents take their bytes once. Each path counts as a file, and so does each content without one."""
        paths = select(func.count()).where(NamedFile.workspace_id == workspace).correlate(None).scalar_subquery()
        sums = select(func.coalesce(func.sum(Content.size), 0), func.count().filter(~_NAMED) + paths)
        size, count = (await session.exec(sums.where(Content.workspace_id == workspace))).one()
        own = await session.get(FileQuota, workspace) or FileQuota(workspace_id=workspace)
        return Usage(
            int(size),
            count,
            self._settings.max_size if own.size is None else own.size,
            self._settings.max_count if own.count is None else own.count,
        )

    async def sweep(self) -> None:
        """Deletes what was kept for runs that have since ended, and the objects that nothing owns."""
        async with self._database.transaction() as session:
            ended = (col(Run.id) == FileUse.run_id, col(Run.finished_at).is_not(None))
            await session.exec(delete(FileUse).where(*ended))
            workspaces = (await session.exec(select(Content.workspace_id).where(Content.dropped).distinct())).all()
        for workspace in workspaces:
            async with self._database.transaction() as session:
                await lock(session, workspace)
                await collect(session, workspace)
        due = select(Stray.location).where(Stray.due <= func.now()).order_by(func.random()).limit(1000)
        async with self._database.transaction() as session:
            locations = (await session.exec(due.with_for_update(skip_locked=True))).all() if self._settings.s3 else ()
        for location in locations:
            await self._objects.delete(location)
            async with self._database.transaction() as session:
                await session.exec(delete(Stray).where(col(Stray.location) == location))


def is_ref(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{64}", text) is not None


async def lock(session: Session, workspace: UUID) -> None:
    await lock_name(session, f"files/{workspace}")


async def size_of(session: Session, workspace: UUID, ref: str) -> int | None:
    query = select(Content.size).where(Content.workspace_id == workspace, Content.ref == ref)
    return (await session.exec(query)).first()


async def add(session: Session, workspace: UUID, staged: Staged, *, attached: bool = False) -> None:
    if await size_of(session, workspace, staged.ref) is None:
        adopted = delete(Stray).where(col(Stray.location) == staged.location, col(Stray.due) > func.clock_timestamp())
        if staged.content is None and not (await session.exec(adopted)).rowcount:
            raise Unavailable("The file's content was swept away while it was being stored. Try again.")
        await session.exec(insert(Content).values(workspace_id=workspace, dropped=False, **vars(staged)))
    if attached:
        await session.exec(update(Content).where(*_one(workspace, staged.ref)).values(attached_at=func.now()))


async def lend(session: Session, workspace: UUID, run: UUID, refs: Iterable[str]) -> None:
    """Keeps these contents until the run ends."""
    if rows := [{"workspace_id": workspace, "ref": ref, "run_id": run} for ref in set(refs)]:
        await session.exec(insert(FileUse).values(rows).on_conflict_do_nothing())


async def drop(session: Session, workspace: UUID, ref: str) -> None:
    await session.exec(update(Content).where(*_one(workspace, ref)).values(dropped=True))


async def collect(session: Session, workspace: UUID) -> None:
    dropped = (col(Content.workspace_id) == workspace, col(Content.dropped))
    needed = _NAMED | col(Content.attached_at).is_not(None)
    await session.exec(update(Content).where(*dropped, needed).values(dropped=False))
    gone = delete(Content).where(*dropped, ~IN_USE).returning(col(Content.location))
    for location in filter(None, (await session.exec(cast(Any, gone))).scalars().all()):
        await session.exec(insert(Stray).values(location=location, workspace_id=workspace, due=func.now()))


def _one(workspace: UUID, ref: str) -> tuple[Any, Any]:
    return col(Content.workspace_id) == workspace, col(Content.ref) == ref


def _full(limit: str) -> Conflict:
    advice = "Make room with `perdure file delete` or `perdure file prune`, or ask an operator for more."
    return Conflict(f"This would take the workspace past its quota of {limit}. {advice}", code="quota-exceeded")
