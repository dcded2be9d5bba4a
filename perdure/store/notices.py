"""Wakes readers when a run changes, in whichever process that happens. A notice is only a hint to read again, so
one that is lost while the connection is down costs a moment and no data."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import asyncpg

from perdure.store.database import Database
from perdure.store.journal import CHANNEL

POLL_SECONDS = 1


class Change:
    def __init__(self, only_idle: bool) -> None:
        self.event, self.only_idle = asyncio.Event(), only_idle

    async def wait(self, seconds: float = POLL_SECONDS) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.event.wait(), min(seconds, POLL_SECONDS))
        self.event.clear()


class Notices:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._readers: dict[str, set[Change]] = {}
        self.closing = False

    def close(self) -> None:
        """Tells every reader to finish, so that the process can stop."""
        self.closing = True
        for run in self._readers:
            self._heard(None, 0, CHANNEL, f"{run} idle")

    @contextmanager
    def watch(self, run: UUID, *, only_idle: bool = False) -> Iterator[Change]:
        """With `only_idle`, a change counts only if it leaves the run parked, paused or ended."""
        readers = self._readers.setdefault(str(run), set())
        readers.add(change := Change(only_idle))
        try:
            yield change
        finally:
            readers.discard(change)
            if not readers:
                del self._readers[str(run)]

    async def listen(self) -> None:
        """Runs until cancelled."""
        while True:
            with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                await self._listen_once()
            await asyncio.sleep(0.5)

    async def _listen_once(self) -> None:
        connection, lost = await self._database.connect(), asyncio.Event()
        try:
            connection.add_termination_listener(lambda _: lost.set())
            await connection.add_listener(CHANNEL, self._heard)
            await lost.wait()
        finally:
            connection.terminate()

    def _heard(self, _connection: object, _pid: int, _channel: str, notice: object) -> None:
        run, _, idle = str(notice).partition(" ")
        for change in self._readers.get(run, ()):
            if idle or not change.only_idle:
                change.event.set()
