"""Connects to the three services, waiting for those that are still starting."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from perdure.blocks.registry import installed
from perdure.errors import Unavailable
from perdure.services.encryption import Cipher
from perdure.services.people import workspaces
from perdure.services.platform import Platform
from perdure.settings import Settings
from perdure.store.database import Database
from perdure.store.history_keys import HistoryKeys
from perdure.store.vault import Vault
from perdure.store.vault_session import VaultSession
from perdure.workflows import messages

PATIENCE = 60


@asynccontextmanager
async def connected(settings: Settings) -> AsyncIterator[Platform]:
    database, session = Database(settings.database_url), VaultSession(settings.vault)
    cipher = Cipher(HistoryKeys(session), database, encrypts=settings.encrypt_history, patient=True)
    try:
        await database.migrate(PATIENCE)
        if settings.owner_key:
            await workspaces.ensure_owner(database, settings.owner_key)
        temporal = await temporal_client(settings, cipher.converter())
        platform = Platform(settings, database, temporal, installed(), Vault(session), cipher)
        try:
            yield platform
        finally:
            await platform.network.close()
    finally:
        await session.close()
        await database.close()


async def temporal_client(settings: Settings, converter: DataConverter, patience: float = PATIENCE) -> Client:
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        try:
            client = await Client.connect(
                settings.temporal_address, namespace=settings.temporal_namespace, data_converter=converter
            )
            await _register_attributes(client)
            return client
        except (RuntimeError, RPCError) as error:
            if asyncio.get_running_loop().time() > deadline:
                message = f"Temporal at {settings.temporal_address} cannot be used: {error}"
                raise Unavailable(f"{message}. Check PERDURE_TEMPORAL_ADDRESS.") from error
            await asyncio.sleep(0.1)


async def _register_attributes(client: Client) -> None:
    operator, namespace = client.operator_service, client.namespace
    try:
        known = await operator.list_search_attributes(ListSearchAttributesRequest(namespace=namespace))
        names = {messages.GRAPH_ATTRIBUTE.name, messages.WORKSPACE_ATTRIBUTE.name} - set(known.custom_attributes)
        if wanted := dict.fromkeys(sorted(names), IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD):
            await operator.add_search_attributes(
                AddSearchAttributesRequest(namespace=namespace, search_attributes=wanted)
            )
    except RPCError as error:
        # A managed Temporal has its attributes registered by its operator.
        if error.status not in (RPCStatusCode.ALREADY_EXISTS, RPCStatusCode.PERMISSION_DENIED):
            raise
