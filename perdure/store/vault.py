"""Secrets, in Vault's key-value engine. Paths are built from ids alone, so no name can lead to another's secret."""

from dataclasses import dataclass, field
from uuid import UUID

from perdure.graph.values import Json
from perdure.store.vault_session import Rejected, VaultSession

_ENGINE = "a key-value engine, version 2, at secret/"


@dataclass(frozen=True)
class Secret:
    fields: dict[str, Json] = field(repr=False)
    version: int


class Vault:
    def __init__(self, session: VaultSession) -> None:
        self.session = session

    async def write(
        self, workspace: UUID, credential: UUID, secret: dict[str, Json], over: int | None = None
    ) -> int | None:
        """Gives the new version. With `over`, it writes only if that version is the newest, or else gives None."""
        path = _path(workspace, credential)
        try:
            written = await self.session.call(
                lambda client: client.secrets.kv.v2.create_or_update_secret(path, secret, cas=over), _ENGINE
            )
        except Rejected as error:
            if "did not match the current version" in error.reason:
                return None
            raise
        return int(written["data"]["version"])

    async def read(self, workspace: UUID, credential: UUID) -> Secret | None:
        path = _path(workspace, credential)
        try:
            found = await self.session.call(
                lambda client: client.secrets.kv.v2.read_secret_version(path, raise_on_deleted_version=True), _ENGINE
            )
        except Rejected as error:
            if error.absent:
                return None
            raise
        return Secret(found["data"]["data"], found["data"]["metadata"]["version"])

    async def delete(self, workspace: UUID, credential: UUID) -> None:
        path = _path(workspace, credential)
        await self.session.call(lambda client: client.secrets.kv.v2.delete_metadata_and_all_versions(path), _ENGINE)

    async def check(self) -> None:
        """Raises Unavailable unless secrets can be read."""
        await self.read(UUID(int=0), UUID(int=0))


def _path(workspace: UUID, credential: UUID) -> str:
    return f"perdure/{workspace}/{credential}"
