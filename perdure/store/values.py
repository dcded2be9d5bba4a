"""Moves a run's values between parcels and chunks. A chunk is named by its content, so storing it twice is free."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import TypeVar
from uuid import UUID

from pydantic_core import from_json, to_json
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import select

from perdure.engine.parcels import Parcel, Parcels, count
from perdure.errors import Invalid
from perdure.graph.values import Json
from perdure.store.database import Database, Session
from perdure.store.tables import Chunk

INLINE_BYTES = 32_000
CHUNK_BYTES = 256_000
MAX_VALUE_BYTES = 100_000_000
BULKY_BYTES = 2_000_000
_CACHE_BYTES = 16_000_000

_Key = TypeVar("_Key")


class TooLarge(Invalid):
    code = "too-large"

    def __init__(self, size: int) -> None:
        super().__init__(f"A value of {size / 10**6:,.0f} MB is past the limit of {MAX_VALUE_BYTES // 10**6} MB.")


def encode(parcel: Parcel) -> Json:
    """A parcel as it is written in chunks and in columns."""
    if parcel.ref is not None:
        return {"ref": parcel.ref, "start": parcel.start, "count": parcel.count}
    return [parcel.value] if parcel.missing is None else {"missing": parcel.missing}


def decode(entry: Json) -> Parcel:
    return Parcel(entry[0]) if isinstance(entry, list) else Parcel(**entry)


class _Loaded:
    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self.parcels = [decode(entry) for entry in from_json(content)]
        self.flat = all(parcel.ref is None for parcel in self.parcels)

    def cut(self, start: int, length: int) -> Iterator[Parcel]:
        """The entries that cover these positions, where an entry may itself stand for several stored values."""
        if self.flat:
            yield from self.parcels[start : start + length]
            return
        at = 0
        for parcel in self.parcels:
            low, high = max(start, at), min(start + length, at + parcel.count)
            if low < high:
                yield Parcel(ref=parcel.ref, start=parcel.start + low - at, count=high - low) if parcel.ref else parcel
            at += parcel.count


class ChunkCache:
    """The chunks last read, since the items of a stream are taken one step at a time."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[tuple[UUID, str], _Loaded] = OrderedDict()
        self._size = 0

    def get(self, key: tuple[UUID, str]) -> _Loaded | None:
        if chunk := self._chunks.get(key):
            self._chunks.move_to_end(key)
        return chunk

    def put(self, key: tuple[UUID, str], chunk: _Loaded) -> None:
        if key not in self._chunks and chunk.size <= _CACHE_BYTES / 2:
            self._chunks[key] = chunk
            self._size += chunk.size
        while self._size > _CACHE_BYTES:
            self._size -= self._chunks.popitem(last=False)[1].size


class Values:
    """One unit of work's view of a run's values. What it stores is written by `flush`."""

    def __init__(self, source: Database | Session, cache: ChunkCache, workspace: UUID, run: UUID) -> None:
        self._source, self._cache, self._workspace, self._run = source, cache, workspace, run
        self._unwritten: dict[str, bytes] = {}
        self.stored_bytes = 0
        self.bulky = False
        """Whether a value opened here was large enough for work on it to hold up the event loop."""

    def light(self, lists: dict[_Key, Parcels], limit: int = INLINE_BYTES) -> dict[_Key, Parcels]:
        """The same values, with the bulkiest lists stored until the rest weighs at most `limit`."""
        texts = {key: [to_json(encode(parcel)) for parcel in parcels] for key, parcels in lists.items()}
        sizes = {key: sum(map(len, entries)) + 12 * len(entries) for key, entries in texts.items()}
        total, result = sum(sizes.values()), dict(lists)
        for key in sorted(sizes, key=lambda key: -sizes[key]) if total > limit else ():
            if total > limit and sizes[key] > 120:
                result[key] = self._store(lists[key], texts.pop(key))
                total -= sizes[key]
        return result

    def parcel(self, value: Json, limit: int = INLINE_BYTES) -> Parcel:
        return self.light({0: [Parcel(value)]}, limit)[0][0]

    def pack(self, parcels: Parcels) -> Parcels:
        """The same values as a few references."""
        return self._store(parcels, [to_json(encode(parcel)) for parcel in parcels])

    async def open(self, parcels: Parcels) -> Parcels:
        """Every value of these parcels, none by reference."""
        opened: Parcels = []
        seen: dict[str, _Loaded] = {}
        size, stack = 0, parcels[::-1]
        while stack:
            parcel = stack.pop()
            if parcel.ref is None:
                opened.append(parcel)
                continue
            chunk = seen[parcel.ref] = seen.get(parcel.ref) or await self._load(parcel.ref)
            inner = list(chunk.cut(parcel.start, parcel.count))
            size += chunk.size * len(inner) // len(chunk.parcels)
            if size > 1.2 * MAX_VALUE_BYTES:
                raise TooLarge(size)
            self.bulky |= size > BULKY_BYTES
            stack += reversed(inner)
        return opened

    async def value(self, parcel: Parcel) -> Json:
        return (await self.open([parcel]))[0].value

    async def flush(self, session: Session) -> None:
        """Safe to repeat, since the transaction may have to be."""
        if self._unwritten:
            shared = {"run_id": self._run, "workspace_id": self._workspace}
            rows = [{**shared, "ref": ref, "content": content} for ref, content in self._unwritten.items()]
            await session.exec(insert(Chunk).on_conflict_do_nothing(), params=rows)

    def _store(self, parcels: Parcels, texts: list[bytes]) -> Parcels:
        refs: Parcels = []
        start = size = 0
        for end, entry in enumerate(texts, 1):
            if len(entry) > MAX_VALUE_BYTES:
                raise TooLarge(len(entry))
            size += len(entry)
            if end == len(texts) or size + len(texts[end]) > CHUNK_BYTES:
                content = b"[%b]" % b",".join(texts[start:end])
                ref = hashlib.sha256(content).hexdigest()[:32]
                if ref not in self._unwritten:
                    self._unwritten[ref] = content
                    self.stored_bytes += len(content)
                refs.append(Parcel(ref=ref, count=count(parcels[start:end])))
                start, size = end, 0
        return refs if len(refs) <= 16 else self.pack(refs)

    async def _load(self, ref: str) -> _Loaded:
        if chunk := self._cache.get((self._run, ref)):
            return chunk
        if (content := self._unwritten.get(ref)) is None:
            query = select(Chunk.content).where(Chunk.run_id == self._run, Chunk.ref == ref)
            if isinstance(self._source, Database):
                async with self._source.transaction() as session:
                    content = (await session.exec(query)).one()
            else:
                content = (await self._source.exec(query)).one()
        chunk = await asyncio.to_thread(_Loaded, content) if len(content) > BULKY_BYTES else _Loaded(content)
        self._cache.put((self._run, ref), chunk)
        return chunk
