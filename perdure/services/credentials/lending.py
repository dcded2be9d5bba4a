"""Hands a credential to one attempt of a step. It is read afresh each time, so a change reaches waiting runs."""

from dataclasses import dataclass
from uuid import UUID

from sqlmodel import select

from perdure.blocks import providers
from perdure.blocks.failures import BlockError
from perdure.blocks.providers import Provider
from perdure.services.credentials import advice, oauth, stored
from perdure.services.platform import Platform
from perdure.store.tables import Credential, Run


@dataclass(frozen=True)
class Loan:
    row: Credential
    credential: providers.Credential


async def for_step(platform: Platform, workspace: UUID, run: UUID, name: str, provider: Provider) -> Loan:
    """Raises a BlockError, which is a TryAgain if a token could not be refreshed just now."""
    tried = None
    while True:
        async with platform.database.transaction() as session:
            user, personal = (await session.exec(select(Run.started_by, Run.personal).where(Run.id == run))).one()
            row = await stored.find(session, workspace, name, user if name in personal else "")
        if fault := advice.unfit(row, name, provider):
            raise BlockError(f"{fault.message} {fault.hint}", code=fault.code)
        assert row is not None
        if row.id == tried:
            message = f'The secret of the credential "{name}" is gone from Vault.'
            raise BlockError(f"{message} Add it with: {advice.command(name, provider)}", code="missing-credential")
        tried = row.id  # It may be replaced between the two reads.
        if (secret := await platform.vault.read(workspace, row.id)) is None:
            continue
        fields = secret.fields
        if row.kind == "oauth":
            if (token := await oauth.access_token(platform, row, secret)) is None:
                continue
            fields = {"api_key": token}
        fields = fields | {"base_url": row.base_url, "hosts": tuple(row.hosts), "trusted": row.trusted}
        return Loan(row, providers.Credential(name, row.provider, **fields))
