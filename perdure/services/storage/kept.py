"""Values under keys. Changes to one scope take turns, which makes `seen` atomic and the limits exact."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from uuid import UUID

from pydantic_core import to_json
from sqlalchemy import delete, func, tuple_
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.blocks.storage import KeyScope
from perdure.errors import Conflict
from perdure.graph.values import Json
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.platform import Platform
from perdure.services.storage.scopes import MAX_PAGE, Choice, Place, place_of
from perdure.store import receipts
from perdure.store.database import Database, Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import KeptValue

MAX_KEYS = 100_000
MAX_SCOPE_BYTES = 100_000_000

_ALIVE = col(KeptValue.expires_at).is_(None) | (col(KeptValue.expires_at) > func.statement_timestamp())


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _at(place: Place, key: str) -> list[Any]:
    return [*place.of(KeptValue), KeptValue.digest == _digest(key), _ALIVE]


@dataclass(frozen=True)
class RunValues:
    """What the blocks of one run get as `Store`."""

    platform: Platform
    workspace: UUID
    run: UUID

    async def get(self, scope: KeyScope, key: str) -> list[Json]:
        place = await place_of(self.platform, self.workspace, self.run, scope)
        async with self.platform.database.transaction() as session:
            return [row.value for row in await session.exec(select(KeptValue).where(*_at(place, key)))]

    async def set(self, once: str, scope: KeyScope, key: str, value: Json, ttl: float | None, overwrite: bool) -> bool:
        async def change(session: Session, place: Place) -> bool:
            old = (await session.exec(select(KeptValue.size).where(*_at(place, key)))).first()
            if old is not None and not overwrite:
                return False
            size = len(key.encode()) + len(to_json(value))
            if old is None or size > old:
                await _check_room(session, place, old is None, size - (old or 0))
            moment = func.statement_timestamp()
            expires_at = None if ttl is None else moment + timedelta(seconds=ttl)
            state = {"value": value, "size": size, "expires_at": expires_at, "updated_at": moment}
            row = insert(KeptValue).values(**vars(place), digest=_digest(key), key=key, **state)
            await session.exec(row.on_conflict_do_update(index_elements=[*vars(place), "digest"], set_=state))
            return True

        return await self._change(once, scope, change)

    async def delete(self, once: str, scope: KeyScope, key: str) -> bool:
        async def change(session: Session, place: Place) -> bool:
            return bool((await session.exec(delete(KeptValue).where(*_at(place, key)))).rowcount)

        return await self._change(once, scope, change)

    async def _change(self, once: str, scope: KeyScope, change: Callable[[Session, Place], Awaitable[bool]]) -> bool:
        place = await place_of(self.platform, self.workspace, self.run, scope)

        async def in_turn(session: Session) -> bool:
            await place.lock(session)
            return await change(session, place)

        return bool(await receipts.once(self.platform.database, self.workspace, self.run, once, in_turn))


async def _check_room(session: Session, place: Place, more_keys: int, more_bytes: int) -> None:
    sums = select(func.count(), func.coalesce(func.sum(KeptValue.size), 0)).where(*place.of(KeptValue), _ALIVE)
    keys, size = (await session.exec(sums)).one()
    if keys + more_keys > MAX_KEYS or size + more_bytes > MAX_SCOPE_BYTES:
        limit = f"The scope {place.scope} may hold {MAX_KEYS:,} keys and {MAX_SCOPE_BYTES // 10**6} MB, and is full."
        raise Conflict(f"{limit} Give keys a ttl, or use `perdure store clear`.", code="quota-exceeded")


async def listing(platform: Platform, caller: Caller, choice: Choice, paging: Paging) -> Page[KeptValue]:
    query = select(KeptValue).where(*await choice.of(KeptValue, platform, caller), _ALIVE)
    async with platform.database.transaction() as session:
        order = (KeptValue.scope, KeptValue.holder, KeptValue.digest)
        return await page(session, query, replace(paging, limit=min(paging.limit, MAX_PAGE)), *order)


async def clear(platform: Platform, caller: Caller, choice: Choice, key: str | None) -> int:
    choice.check_definite()
    query = delete(KeptValue).where(*await choice.of(KeptValue, platform, caller), _ALIVE)
    async with platform.database.transaction() as session:
        count = (await session.exec(query if key is None else query.filter_by(digest=_digest(key)))).rowcount
        if count:
            audit.record(session, caller, "store.cleared", *choice.scopes(), **vars(choice), keys=count)
    return count


async def sweep(database: Database) -> None:
    """Rows that a step is changing are left, since it may be giving them a new life."""
    identity = (col(KeptValue.workspace_id), col(KeptValue.scope), col(KeptValue.holder), col(KeptValue.digest))
    expired = select(*identity).where(col(KeptValue.expires_at) <= func.now()).limit(50_000)
    async with database.transaction() as session:
        await session.exec(delete(KeptValue).where(tuple_(*identity).in_(expired.with_for_update(skip_locked=True))))
