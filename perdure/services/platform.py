"""One process's connections to the three services, and the transaction on a run that nearly every use case needs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from uuid import UUID
from weakref import WeakValueDictionary

from temporalio.client import Client

from perdure.blocks.network import Network
from perdure.blocks.registry import Registry
from perdure.services.agents.transcript import Recent
from perdure.services.encryption import Cipher
from perdure.services.outbox import Relay
from perdure.services.plans import Plans
from perdure.settings import Settings
from perdure.store import journal
from perdure.store.contents import Contents
from perdure.store.database import Database, Session
from perdure.store.journal import Journal
from perdure.store.notices import Notices
from perdure.store.values import ChunkCache, Values
from perdure.store.vault import Secret, Vault


class Platform:
    def __init__(
        self, settings: Settings, database: Database, temporal: Client, registry: Registry, vault: Vault, cipher: Cipher
    ) -> None:
        self.settings, self.database, self.temporal, self.registry = settings, database, temporal, registry
        self.vault, self.cipher = vault, cipher
        self.network = Network(settings.allow_hosts)
        self.notices = Notices(database)
        self.contents = Contents(database, settings.files)
        self.plans = Plans(database, registry)
        self.relay = Relay(database, temporal, self.plans)
        self.transcripts = Recent()
        self.lent: dict[tuple[UUID, UUID], Secret] = {}
        self._chunks = ChunkCache()
        self._turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()

    def values(self, workspace: UUID, run: UUID, session: Session | None = None) -> Values:
        return Values(session or self.database, self._chunks, workspace, run)

    @asynccontextmanager
    async def journal(self, workspace: UUID, run: UUID) -> AsyncIterator[Journal]:
        # Queuing here, not at the row's lock, keeps one wide run from taking every connection of the pool.
        async with self._turns.setdefault(run, asyncio.Lock()), self.database.transaction() as session:
            entry = Journal(session, await journal.lock(session, workspace, run), self.values(workspace, run, session))
            yield entry
            await entry.flush()
        for addressee in entry.posted:
            self.relay.send_soon(addressee)
