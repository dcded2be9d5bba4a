"""A workspace's files: paths that name contents. People and runs change them in the same way."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from uuid import UUID

from pydantic_core import PydanticCustomError
from sqlalchemy import func, update
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from perdure.blocks.storage import File, WorkspaceFile, clean_path, clean_prefix
from perdure.errors import Conflict, Invalid, NotFound
from perdure.graph.values import Json
from perdure.services import audit, runs
from perdure.services.access import Caller
from perdure.services.people import workspaces
from perdure.services.platform import Platform
from perdure.store import contents, receipts
from perdure.store.contents import Staged, Usage
from perdure.store.database import Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Content, FileQuota, NamedFile, now


def view(row: NamedFile) -> WorkspaceFile:
    name = row.path.rpartition("/")[2]
    return WorkspaceFile(file=row.ref, name=name, size=row.size, path=row.path, updated_at=row.updated_at.isoformat())


async def listing(platform: Platform, workspace: UUID, prefix: str, paging: Paging) -> Page[NamedFile]:
    async with platform.database.transaction() as session:
        return await page(session, _under(workspace, checked(prefix, clean_prefix)), paging, NamedFile.path)


async def put(platform: Platform, caller: Caller, path: str, content: bytes) -> WorkspaceFile:
    staged = await platform.contents.stage(caller.workspace, content, path := checked(path))
    async with platform.database.transaction() as session:
        return await _put(platform, session, caller, path, staged, overwrite=True, run=None)


async def read(platform: Platform, workspace: UUID, path: str) -> bytes:
    ref = None
    while True:  # The file may be replaced between looking up its path and reading its content.
        async with platform.database.transaction() as session:
            if (row := await session.get(NamedFile, (workspace, checked(path)))) is None:
                raise NotFound("file", path)
        if (found := await platform.contents.read(workspace, row.ref)) is not None:
            return found
        if ref == (ref := row.ref):
            raise Conflict(f'The content of "{path}" is gone from S3, or was changed there.', code="missing-file")


async def content(platform: Platform, workspace: UUID, ref: str) -> bytes:
    if (found := await platform.contents.read(workspace, ref)) is None:
        raise NotFound("file", ref)
    return found


async def delete(platform: Platform, caller: Caller, path: str) -> None:
    async with platform.database.transaction() as session:
        if not await _delete(session, caller, checked(path), None):
            raise NotFound("file", path)


async def usage(platform: Platform, workspace: UUID) -> Usage:
    async with platform.database.transaction() as session:
        return await platform.contents.usage(session, workspace)


async def prune(platform: Platform, caller: Caller, age: float) -> tuple[int, int]:
    """Gives the bytes and the files that were freed."""
    old = col(Content.attached_at) <= func.statement_timestamp() - timedelta(seconds=age)
    unused = update(Content).where(col(Content.workspace_id) == caller.workspace, old, ~contents.IN_USE)
    async with platform.database.transaction() as session:
        await contents.lock(session, caller.workspace)
        before = await platform.contents.usage(session, caller.workspace)
        await session.exec(unused.values(attached_at=None, dropped=True))
        await contents.collect(session, caller.workspace)
        after = await platform.contents.usage(session, caller.workspace)
        size, count = before.size - after.size, before.count - after.count
        audit.record(session, caller, "file.pruned", f"{count} files", size=size)
    return size, count


async def set_quota(platform: Platform, caller: Caller, name: str, limits: dict[str, int | None]) -> Usage:
    async with platform.database.transaction() as session:
        workspace = (await workspaces.named(session, name)).id
        if limits:
            await contents.lock(session, workspace)
            row = await session.get(FileQuota, workspace) or FileQuota(workspace_id=workspace)
            session.add(row.sqlmodel_update(limits))
            audit.record(session, replace(caller, workspace=workspace), "workspace.changed", name, file_quota=limits)
            await session.flush()
        return await platform.contents.usage(session, workspace)


def _under(workspace: UUID, prefix: str) -> SelectOfScalar[NamedFile]:
    return select(NamedFile).where(
        NamedFile.workspace_id == workspace, col(NamedFile.path).startswith(prefix, autoescape=True)
    )


async def _put(
    platform: Platform, session: Session, by: Caller, path: str, staged: Staged, overwrite: bool, run: UUID | None
) -> WorkspaceFile:
    async with platform.contents.within_quota(session, by.workspace):
        await contents.add(session, by.workspace, staged)
        if (row := await session.get(NamedFile, (by.workspace, path))) is None:
            session.add(row := NamedFile(workspace_id=by.workspace, path=path, ref=staged.ref, updated_by=by.name))
        elif overwrite:
            await contents.drop(session, by.workspace, row.ref)
        else:
            raise Conflict(f'There is already a file "{path}". Choose another path.', code="file-exists")
        row.ref, row.size, row.updated_by, row.updated_at = staged.ref, staged.size, by.name, now()
        audit.record(session, by, "file.written", path, size=staged.size, run=run)
        await session.flush()
    return view(row)


async def _delete(session: Session, by: Caller, path: str, run: UUID | None) -> bool:
    await contents.lock(session, by.workspace)
    if (row := await session.get(NamedFile, (by.workspace, path))) is None:
        return False
    await session.delete(row)
    audit.record(session, by, "file.deleted", path, run=run)
    await session.flush()
    await contents.drop(session, by.workspace, row.ref)
    await contents.collect(session, by.workspace)
    return True


@dataclass(frozen=True)
class RunFiles:
    """What the blocks of one run get as `Files`."""

    platform: Platform
    workspace: UUID
    run: UUID

    async def attach(self, name: str, content: bytes) -> File:
        staged = await self.platform.contents.stage(self.workspace, content)
        async with self.platform.database.transaction() as session:
            await self.keep(session, staged)
        return File(file=staged.ref, name=name, size=staged.size)

    async def keep(self, session: Session, staged: Staged) -> None:
        async with self.platform.contents.within_quota(session, self.workspace):
            await contents.add(session, self.workspace, staged, attached=True)
            await contents.lend(session, self.workspace, self.run, [staged.ref])

    async def find(self, path: str) -> WorkspaceFile | None:
        return next(iter(await self._lent(_under(self.workspace, "").where(NamedFile.path == path))), None)

    async def listing(self, prefix: str, after: str, limit: int) -> list[WorkspaceFile]:
        later = _under(self.workspace, prefix).where(NamedFile.path > after)
        return await self._lent(later.order_by(col(NamedFile.path)).limit(limit))

    async def put(self, once: str, path: str, content: bytes, overwrite: bool) -> File:
        staged, by = await self.platform.contents.stage(self.workspace, content, path), await self._starter()

        async def change(session: Session) -> Json:
            file = await _put(self.platform, session, by, path, staged, overwrite, self.run)
            await contents.lend(session, self.workspace, self.run, [staged.ref])
            return file.model_dump()

        return File(**await self._once(once, change))

    async def delete(self, once: str, path: str) -> bool:
        by = await self._starter()
        return bool(await self._once(once, lambda session: _delete(session, by, path, self.run)))

    async def _lent(self, query: SelectOfScalar[NamedFile]) -> list[WorkspaceFile]:
        async with self.platform.database.transaction() as session:
            await contents.lock(session, self.workspace)
            rows = (await session.exec(query)).all()
            await contents.lend(session, self.workspace, self.run, (row.ref for row in rows))
        return list(map(view, rows))

    async def _starter(self) -> Caller:
        return audit.on_behalf(self.workspace, (await runs.get(self.platform, self.workspace, self.run)).started_by)

    async def _once(self, key: str, change: Callable[[Session], Awaitable[Json]]) -> Json:
        return await receipts.once(self.platform.database, self.workspace, self.run, key, change)


def checked(text: str, clean: Callable[[str], str] = clean_path) -> str:
    try:
        return clean(text)
    except PydanticCustomError as error:
        raise Invalid(" ".join(map(str, (error.context or {}).values())), code="invalid-path") from None
