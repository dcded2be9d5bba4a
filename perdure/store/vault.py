"""Secrets, in Vault's key-value engine. Paths are built from ids alone, so no name can lead to another's secret."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import hvac
import hvac.exceptions
import requests

from perdure.errors import Unavailable
from perdure.graph.values import Json


@dataclass(frozen=True)
class Secret:
    fields: dict[str, Json] = field(repr=False)
    version: int


class _Overtaken(Exception):
    pass


class Vault:
    def __init__(self, url: str, token: str) -> None:
        session = requests.Session()
        session.trust_env = not url.startswith(("http://127.", "http://localhost"))  # No proxy for loopback.
        self._client = hvac.Client(url=url, token=token, timeout=5, session=session)
        self._secrets = self._client.secrets.kv.v2

    async def write(
        self, workspace: UUID, credential: UUID, secret: dict[str, Json], over: int | None = None
    ) -> int | None:
        """Gives the new version. With `over`, it writes only if that version is the newest, or else gives None."""
        try:
            written = await self._call(
                self._secrets.create_or_update_secret, _path(workspace, credential), secret, cas=over
            )
        except _Overtaken:
            return None
        return int(written["data"]["version"])

    async def read(self, workspace: UUID, credential: UUID) -> Secret | None:
        try:
            found = await self._call(
                self._secrets.read_secret_version, _path(workspace, credential), raise_on_deleted_version=True
            )
        except hvac.exceptions.InvalidPath:
            return None
        return Secret(found["data"]["data"], found["data"]["metadata"]["version"])

    async def delete(self, workspace: UUID, credential: UUID) -> None:
        await self._call(self._secrets.delete_metadata_and_all_versions, _path(workspace, credential))

    async def check(self) -> None:
        """Raises Unavailable unless secrets can be read."""
        await self.read(UUID(int=0), UUID(int=0))

    async def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return await asyncio.to_thread(method, *args, **options)
        except (hvac.exceptions.VaultError, requests.RequestException) as error:
            if isinstance(error, hvac.exceptions.InvalidPath) and not error.errors:
                raise
            if isinstance(error, hvac.exceptions.InvalidRequest) and "did not match the current version" in str(error):
                raise _Overtaken from None
            state = "is sealed" if isinstance(error, hvac.exceptions.VaultDown) else "cannot be reached"
            if isinstance(error, hvac.exceptions.Forbidden | hvac.exceptions.InvalidPath):
                state = "refuses PERDURE_VAULT_TOKEN, or has no key-value engine at secret/"
            raise Unavailable(f"Vault {state}.", code="vault-down") from None


def _path(workspace: UUID, credential: UUID) -> str:
    return f"perdure/{workspace}/{credential}"
