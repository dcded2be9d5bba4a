"""Hands a credential to one attempt of a step. It is looked up afresh each time, so a change reaches waiting runs."""

import asyncio
from dataclasses import dataclass
from uuid import UUID

from perdure.blocks import providers
from perdure.blocks.failures import BlockError
from perdure.blocks.providers import Provider
from perdure.services.credentials import advice, oauth
from perdure.services.platform import Platform
from perdure.store.tables import Credential
from perdure.store.vault import Secret

_KEEP_SECONDS = 1
_FOR_RUN = """
SELECT credentials.* FROM runs JOIN credentials USING (workspace_id) WHERE workspace_id = $1 AND runs.id = $2
AND name = $3 AND holder = CASE WHEN personal::jsonb ? $3 THEN started_by ELSE '' END
"""


@dataclass(frozen=True)
class Loan:
    row: Credential
    credential: providers.Credential


async def _secret(platform: Platform, row: Credential, run: UUID) -> Secret | None:
    """Under one id only an OAuth secret ever changes, so a run's steps in quick succession share one read."""
    if row.kind == "oauth":
        return await platform.vault.read(row.workspace_id, row.id)
    if (secret := platform.lent.get(key := (run, row.id))) is None and (
        secret := await platform.vault.read(row.workspace_id, row.id)
    ):
        platform.lent[key] = secret
        asyncio.get_running_loop().call_later(_KEEP_SECONDS, platform.lent.pop, key, None)
    return secret


async def for_step(platform: Platform, workspace: UUID, run: UUID, name: str, provider: Provider) -> Loan:
    """Raises a BlockError, which is a TryAgain if a token could not be refreshed just now."""
    tried = None
    while True:
        async with platform.database.reading() as driver:
            found = await driver.fetchrow(_FOR_RUN, workspace, run, name)
        row = Credential(**found) if found else None
        if fault := advice.unfit(row, name, provider):
            raise BlockError(f"{fault.message} {fault.hint}", code=fault.code)
        assert row is not None
        if row.id == tried:
            message = f'The secret of the credential "{name}" is gone from Vault.'
            raise BlockError(f"{message} Add it with: {advice.command(name, provider)}", code="missing-credential")
        tried = row.id  # It may be replaced between the two reads.
        if (secret := await _secret(platform, row, run)) is None:
            continue
        fields = secret.fields
        if row.kind == "oauth":
            if (token := await oauth.access_token(platform, row, secret)) is None:
                continue
            fields = {"api_key": token}
        fields = fields | {"base_url": row.base_url, "hosts": tuple(row.hosts), "trusted": row.trusted}
        return Loan(row, providers.Credential(name, row.provider, **fields))
