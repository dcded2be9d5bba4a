"""A block's only way to the world. One is made for each attempt of a step."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeVar

import httpx2

from perdure.blocks.confined import Confined
from perdure.blocks.failures import BlockError
from perdure.blocks.network import Network, Traffic
from perdure.blocks.providers import Credential, Provider, as_credits
from perdure.blocks.storage import File as File
from perdure.blocks.storage import Files, Memories, Store
from perdure.graph.values import Json
from perdure.llm.prices import Price

_T = TypeVar("_T")


class WorldError(Exception):
    """The platform could not serve a block. That is no failure of the step, and uses up none of its attempts."""


@dataclass(frozen=True)
class World:
    """What the platform lends to the blocks of one run."""

    network: Network
    confined: Confined
    read_file: Callable[[str], Awaitable[bytes | None]]
    own_price: Callable[[str], Awaitable[Price | None]]
    sandbox: bool = False
    """Whether an operator has allowed full Python and shell."""
    files: Files | None = None
    store: Store | None = None
    memories: Memories | None = None


@dataclass
class Meter:
    """What a block has said about the cost of its attempt."""

    charged: Decimal | None = None
    estimated: bool = False
    """It was billed, but does not know how much."""
    model: str | None = None
    tokens: Counter[str] = field(default_factory=Counter)


class Context:
    def __init__(self, world: World, idempotency_key: str) -> None:
        self.idempotency_key = idempotency_key
        """The same on every attempt of this step, and on no other step."""
        self.resumed = False
        """Whether the block is being called again after a wait."""
        self.memo: Json = None
        self.timed_out = False
        self.credential: Credential | None = None
        self._world = world
        self._provider: Provider | None = None
        self._traffic = Traffic()
        self._meter = Meter()
        self._limit: asyncio.Timeout | None = None
        self._listener: Callable[[str, str], None] | None = None
        self._errands: Any = None
        """For Perdure's own agent blocks: the services that they use."""
        self._prices: dict[str, Price | None] = {}

    @property
    def api_key(self) -> str:
        if self.credential is None:
            raise BlockError("This block has no provider that takes a key.", code="missing-credential")
        return self.credential.api_key

    @cached_property
    def http(self) -> httpx2.AsyncClient:
        """Refuses private addresses. Let its errors rise: they are sorted into retries and failures for you."""
        trusted = self.credential.base_url if self.credential and self.credential.trusted else None
        return self._world.network.client(self._traffic, trusted)

    @cached_property
    def client(self) -> Any:
        """What the provider's client factory makes."""
        if self._provider is None or self._provider.client is None:
            raise BlockError("This block has no provider with a client factory.", code="block-error")
        return self._provider.client(self.credential or Credential("", self._provider.name), self.http)

    async def read(self, file: File) -> bytes:
        if (content := await self._patiently(lambda: self._world.read_file(file.file))) is None:
            raise BlockError(
                f'The file "{file.name}" is not stored in this workspace, or has been deleted.', code="missing-file"
            )
        return content

    async def write(self, name: str, content: bytes) -> File:
        """Stores a file for this run, within the workspace's quota. It has no path, and replaces nothing."""
        return await self._patiently(lambda: self._files.attach(name, content))

    @property
    def _restartable(self) -> bool:
        """Whether starting the attempt afresh would repeat no effect and pay for nothing twice."""
        return not self._traffic.fresh and "http" not in vars(self) and self._meter == Meter()

    async def _patiently(self, call: Callable[[], Awaitable[_T]]) -> _T:
        """An attempt that has something to lose sits out an outage, and the time of its timeout stands still."""
        if self._restartable:
            return await call()
        clock, limit, left = asyncio.get_running_loop().time, self._limit, None
        if limit and not limit.expired() and (deadline := limit.when()):
            left = deadline - clock()
            limit.reschedule(None)
        try:
            while True:
                with suppress(WorldError):
                    return await call()
                await asyncio.sleep(1)
        finally:
            if limit and left is not None:
                with suppress(RuntimeError):  # The attempt has ended already.
                    limit.reschedule(clock() + left)

    @property
    def _files(self) -> Files:
        assert self._world.files is not None
        return self._world.files

    @property
    def _store(self) -> Store:
        assert self._world.store is not None
        return self._world.store

    @property
    def _memories(self) -> Memories:
        assert self._world.memories is not None
        return self._world.memories

    async def own_price(self, model: str) -> Price | None:
        """The workspace's own price for a model, as it was when this attempt first asked."""
        if model not in self._prices:
            self._prices[model] = await self._world.own_price(model)
        return self._prices[model]

    def stream(self, text: str, kind: str = "text") -> None:
        """Shows a piece of text at once, as a `step.tokens` event. It reaches no wire."""
        if self._listener and text:
            self._listener(text, kind)

    def charge(self, credits: float | Decimal) -> None:
        """Reports what the attempt really cost. Without this, a successful step costs all that was held for it."""
        self._meter.charged = (self._meter.charged or 0) + as_credits(credits)
