"""Memories. A search scores every memory that passes its filters: there is no approximate index to miss one."""

import itertools
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID, uuid4

from sqlalchemy import ARRAY, REAL, Float, Text, cast, delete, exc, func, literal, text
from sqlalchemy.dialects.postgresql import TSQUERY, insert
from sqlalchemy.orm import defer
from sqlalchemy.types import UserDefinedType
from sqlmodel import col, select

from perdure.blocks.storage import Embedding, Match, MemoryScope, Recalled
from perdure.errors import Conflict, NotFound
from perdure.graph.values import Json
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.platform import Platform
from perdure.services.storage.scopes import MAX_PAGE, Choice, place_of
from perdure.store import receipts
from perdure.store.database import Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Memory

MAX_MEMORIES = 10_000
_MAX_ASKED = 16_000
"""Characters of a query's words. Normalising can multiply them, past what PostgreSQL's stack holds."""

_LIGHT = [defer(column) for column in (Memory.embedding, Memory.words)]  # type: ignore[arg-type]
_NEWEST = (col(Memory.created_at).desc(), col(Memory.id).desc())
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


class _Vector(UserDefinedType[Any]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "vector"


def view(row: Memory) -> Recalled:
    return Recalled(id=str(row.id), text=row.text, tags=row.tags, data=row.data, created_at=row.created_at.isoformat())


def _words(sentence: str) -> str:
    """In scripts that are written without spaces, each character counts as a word."""
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", sentence).casefold().replace("\0", " "))


def _tagged(tags: list[str]) -> list[Any]:
    return [col(Memory.tags).op("@>")(literal(tags, Memory.tags.type))] if tags else []  # type: ignore[attr-defined]


@dataclass(frozen=True)
class RunMemories:
    """What the blocks of one run get as `Memories`."""

    platform: Platform
    workspace: UUID
    run: UUID

    async def check_vectors(self) -> None:
        present = select(func.to_regtype("vector").is_not(None))
        async with self.platform.database.transaction() as session:
            if (await session.exec(present)).one():
                return
            with suppress(exc.DBAPIError):
                async with session.begin_nested():
                    await (await session.connection()).execute(text("CREATE EXTENSION IF NOT EXISTS vector"))
            if not (await session.exec(present)).one():
                raise Conflict(
                    "A memory with a model needs pgvector in PostgreSQL. Have an operator install it and run "
                    "CREATE EXTENSION vector, or leave out the model to search by words.",
                    code="no-pgvector",
                )

    async def add(
        self, once: str, scope: MemoryScope, sentence: str, tags: list[str], data: Json, embedding: Embedding | None
    ) -> str:
        place = await place_of(self.platform, self.workspace, self.run, scope)

        async def change(session: Session) -> str:
            await place.lock(session)
            if (await session.exec(select(func.count()).where(*place.of(Memory)))).one() >= MAX_MEMORIES:
                limit = f"The scope {scope} may hold {MAX_MEMORIES:,} memories, and is full."
                raise Conflict(f"{limit} Use memory.forget or `perdure memory forget`.", code="quota-exceeded")
            row = insert(Memory).values(
                **vars(place),
                id=(made := uuid4()),
                text=sentence,
                data=data,
                tags=tags,
                words=func.to_tsvector("english", _words(sentence)),
                model=embedding and embedding.model,
                embedding=embedding and embedding.vector,
                created_at=func.clock_timestamp(),
            )
            await session.exec(row)
            return str(made)

        return str(await receipts.once(self.platform.database, self.workspace, self.run, once, change))

    async def search(
        self, scope: MemoryScope, tags: list[str], query: str, embedding: Embedding | None, limit: int
    ) -> tuple[list[Match], int]:
        chosen = await self._chosen(scope, tags)
        near: list[Match] = []
        async with self.platform.database.transaction() as session:
            if embedding:
                alike = col(Memory.model).is_not_distinct_from(embedding.model)
                alike &= func.cardinality(Memory.embedding) == len(embedding.vector)
                wanted = select(cast(literal(embedding.vector, ARRAY(REAL)), _Vector())).scalar_subquery()
                distance = cast(Memory.embedding, _Vector()).op("<=>", return_type=Float)(wanted).label("distance")
                nearest = select(Memory, distance).where(*chosen, alike).order_by(distance, *_NEWEST)
                near = [
                    Match(**dict(view(row)), similarity=round(1 - apart, 4))
                    for row, apart in await session.exec(nearest.options(*_LIGHT).limit(limit))
                ]
                chosen.append(~alike)
            asked = " ".join(dict.fromkeys(_words(query).split()))[:_MAX_ASKED]
            every_word = cast(func.plainto_tsquery("english", asked), Text)
            any_word = select(cast(func.replace(every_word, "' & '", "' | '"), TSQUERY)).scalar_subquery()
            best = select(Memory).where(*chosen, col(Memory.words).op("@@")(any_word)).options(*_LIGHT)
            rows = await session.exec(best.order_by(func.ts_rank(Memory.words, any_word).desc(), *_NEWEST).limit(limit))
            worded = [Match(**dict(view(row))) for row in rows]
            by_words = (await session.exec(select(func.count()).where(*chosen))).one()
        # The two scores cannot be compared, so the lists take turns.
        merged = [match for pair in itertools.zip_longest(near, worded) for match in pair if match]
        return merged[:limit], by_words

    async def listing(
        self, scope: MemoryScope, tags: list[str], cursor: str | None, limit: int
    ) -> tuple[list[Recalled], str | None]:
        found = await _page(self.platform, await self._chosen(scope, tags), Paging(limit, cursor))
        return list(map(view, found.items)), found.next_cursor

    async def forget(self, once: str, scope: MemoryScope, tags: list[str], one: UUID | None) -> int:
        chosen = await self._chosen(scope, tags)
        database = self.platform.database
        return int(await receipts.once(database, self.workspace, self.run, once, lambda s: _forget(s, chosen, one)))

    async def _chosen(self, scope: MemoryScope, tags: list[str]) -> list[Any]:
        return [*(await place_of(self.platform, self.workspace, self.run, scope)).of(Memory), *_tagged(tags)]


async def _page(platform: Platform, chosen: list[Any], paging: Paging) -> Page[Memory]:
    query, paging = select(Memory).where(*chosen).options(*_LIGHT), replace(paging, limit=min(paging.limit, MAX_PAGE))
    async with platform.database.transaction() as session:
        return await page(session, query, paging, Memory.created_at, Memory.id, descending=True)


async def _forget(session: Session, chosen: list[Any], one: UUID | None) -> int:
    query = delete(Memory).where(*chosen)
    return (await session.exec(query.filter_by(id=one) if one else query)).rowcount


async def listing(platform: Platform, caller: Caller, choice: Choice, tags: list[str], paging: Paging) -> Page[Memory]:
    return await _page(platform, [*await choice.of(Memory, platform, caller), *_tagged(tags)], paging)


async def forget(platform: Platform, caller: Caller, choice: Choice, tags: list[str], one: UUID | None = None) -> int:
    if one is None:
        choice.check_definite()
    chosen = [*await choice.of(Memory, platform, caller), *_tagged(tags)]
    async with platform.database.transaction() as session:
        if count := await _forget(session, chosen, one):
            subject = one or choice.scopes().pop()
            audit.record(session, caller, "memory.forgotten", subject, **vars(choice), memories=count)
        elif one:
            raise NotFound("memory", one)
    return count
