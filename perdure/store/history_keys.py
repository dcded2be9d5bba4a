"""The data keys that encrypt histories. Vault's transit engine makes and unwraps them, and they are kept only in
memory: a payload carries its own key, wrapped."""

import asyncio
import time
from base64 import b64decode
from collections import OrderedDict
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

import hvac
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure.errors import Forbidden, Unavailable
from perdure.settings import VaultAccess
from perdure.store.vault_policy import HISTORY_KEY
from perdure.store.vault_session import Rejected, VaultSession

RECHECK_SECONDS = 5
"""How long a key is used without asking Vault whether there has been a rotation."""
MAX_SECONDS = 3600
MAX_USES = 1_000_000
"""Far below the 2**32 uses up to which random nonces are safe."""
MAX_CACHED = 10_000

_RECHECK_WAIT = 0.5
_NEEDS = f"the key {HISTORY_KEY} in a transit engine at transit/"

_T = TypeVar("_T")


class UnknownKey(Unavailable):
    """Vault works, but will not unwrap this key: it is forged, another Vault's, or of a version that was retired."""


@dataclass
class DataKey:
    cipher: AESGCM = field(repr=False)
    wrapped: str
    version: int
    made: float
    uses: int = 0

    def wear(self) -> float:
        """At 1 it may no longer be used. It is replaced from half of that, so that a short outage stops nothing."""
        return max((time.monotonic() - self.made) / MAX_SECONDS, self.uses / MAX_USES)


class HistoryKeys:
    def __init__(self, session: VaultSession) -> None:
        self._session = session
        self._current: DataKey | None = None
        self._checked = 0.0
        self._refreshing: asyncio.Task[None] | None = None
        self._known: OrderedDict[str, AESGCM] = OrderedDict()
        self._unwrapping: dict[str, asyncio.Task[AESGCM]] = {}

    async def take(self) -> DataKey:
        """The key for one more payload."""
        if self._current and time.monotonic() - self._checked > RECHECK_SECONDS:
            self._refresh_soon()
        patience = self._checked + _RECHECK_WAIT - time.monotonic()
        if self._refreshing and not self._refreshing.done() and patience > 0:
            # While the key is still good, a Vault that is slow or away holds payloads up only this long.
            await asyncio.wait([self._refreshing], timeout=patience)
        while (key := self._current) is None or key.wear() >= 1:
            await asyncio.shield(self._refresh_soon())
        key.uses += 1
        return key

    async def unwrap(self, wrapped: str) -> AESGCM:
        if wrapped in self._known:
            self._known.move_to_end(wrapped)
            return self._known[wrapped]
        if wrapped not in self._unwrapping:
            self._unwrapping[wrapped] = _shared(self._unwrap(wrapped))
            self._unwrapping[wrapped].add_done_callback(lambda _: self._unwrapping.pop(wrapped))
        return await asyncio.shield(self._unwrapping[wrapped])

    async def version(self) -> int:
        found = await self._session.call(lambda client: _transit(client).read_key(HISTORY_KEY), _NEEDS)
        return int(found["data"]["latest_version"])

    async def check(self) -> int:
        """Does all that a server will ask of the transit engine, and gives the key's version."""
        await self._unwrap((await self.take()).wrapped)
        return await self.version()

    def _refresh_soon(self) -> asyncio.Task[None]:
        if self._refreshing is None or self._refreshing.done():
            self._checked, self._refreshing = time.monotonic(), _shared(self._refresh())
        return self._refreshing

    async def _refresh(self) -> None:
        if (key := self._current) and key.wear() < 0.5 and await self.version() == key.version:
            return
        made = await self._session.call(
            lambda client: _transit(client).generate_data_key(HISTORY_KEY, "plaintext", bits=256), _NEEDS
        )
        wrapped, version = made["data"]["ciphertext"], made["data"]["key_version"]
        self._current = DataKey(self._remember(wrapped, made), wrapped, version, time.monotonic())

    async def _unwrap(self, wrapped: str) -> AESGCM:
        try:
            reply = await self._session.call(lambda client: _transit(client).decrypt_data(HISTORY_KEY, wrapped), _NEEDS)
        except Rejected as error:
            if not error.reason:
                raise
            message = f"Vault cannot unwrap a history's key. Check that it has {_NEEDS}, with its older versions."
            raise UnknownKey(message) from None
        return self._remember(wrapped, reply)

    def _remember(self, wrapped: str, reply: Any) -> AESGCM:
        cipher = self._known[wrapped] = AESGCM(b64decode(reply["data"]["plaintext"]))
        if len(self._known) > MAX_CACHED:
            self._known.popitem(last=False)
        return cipher


async def rotate(operator: VaultAccess) -> int:
    """Gives the new version."""
    session = VaultSession(operator, "VAULT_TOKEN")
    try:
        reply = await session.call(lambda client: _transit(client).rotate_key(HISTORY_KEY), _NEEDS)
        # An older Vault answers with no body.
        return int(reply["data"]["latest_version"]) if isinstance(reply, dict) else await HistoryKeys(session).version()
    except Rejected as error:
        if error.reason:
            raise
        path = f"transit/keys/{HISTORY_KEY}/rotate"
        raise Forbidden(f"Vault refuses VAULT_TOKEN. Use a token that may update {path}.") from None
    finally:
        await session.close()


def _transit(client: hvac.Client) -> Any:
    """hvac's stubs leave most of this engine untyped."""
    return client.secrets.transit


def _shared(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """A task for any number of callers, whose failure is not worth a log line if all of them have left."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
