"""Workspaces, which operators create and put on tiers."""

from dataclasses import replace
from uuid import UUID

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, delete, select, update

from perdure.errors import Conflict, NotFound
from perdure.services import access, audit
from perdure.services.access import FIRST_USER, FIRST_WORKSPACE, Caller
from perdure.services.people import invitations, keys, members
from perdure.store import ledger
from perdure.store.database import Database, Session, lock_name
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Account, ApiKey, Credential, Tier, Workspace


async def named(session: Session, name: str) -> Workspace:
    if (found := (await session.exec(select(Workspace).where(Workspace.name == name))).first()) is None:
        raise NotFound("workspace", name)
    return found


async def ensure_owner(database: Database, token: str) -> None:
    """Makes sure that the first workspace exists, and that this key, in place of any earlier one, opens it."""
    async with database.transaction() as session:
        await lock_name(session, "perdure.owner")
        await _open(session, Workspace(name=FIRST_WORKSPACE), None)
        workspace = await named(session, FIRST_WORKSPACE)
        owner = await members.admit(session, workspace.id, FIRST_USER, "owner")
        owner.signs_in = True
        if not (await session.exec(select(ApiKey.id).where(ApiKey.digest == access.digest(token)))).first():
            got_with_it = (col(ApiKey.user_id) == owner.user_id) & (col(ApiKey.kind) != "key")
            await session.exec(delete(ApiKey).where(col(ApiKey.from_settings) | got_with_it))
            keys.issue(session, workspace.id, owner.user_id, token, name="PERDURE_OWNER_KEY", from_settings=True)


async def create(
    database: Database, caller: Caller, name: str, owner: str, tier: str | None, overage: float | None
) -> tuple[Workspace, str, str]:
    """Also gives a key and an invitation for its first owner."""
    members.check_free(owner)
    async with database.transaction() as session:
        await _check_tier(session, tier)
        workspace = Workspace(name=name, tier=tier)
        if not await _open(session, workspace, None if overage is None else ledger.micros(overage)):
            raise Conflict(f'There is a workspace "{name}" already. Choose another name.')
        audit.record(session, caller, "workspace.created", name, owner=owner, tier=tier, overage=overage)
        there = replace(caller, workspace=workspace.id)
        key = members.first_key(session, there, await members.admit(session, workspace.id, owner, "owner"), owner)
        return workspace, key, (await invitations.issue(session, there, owner, "owner"))[1]


async def set_tier(database: Database, caller: Caller, name: str, tier: str | None) -> Workspace:
    async with database.transaction() as session:
        workspace = await named(session, name)
        await _check_tier(session, tier)
        audit.record(
            session,
            replace(caller, workspace=workspace.id),
            "workspace.changed",
            name,
            tier=tier,
            before=workspace.tier,
        )
        workspace.tier = tier
        if tier and name != FIRST_WORKSPACE:
            await session.exec(
                update(Credential).where(col(Credential.workspace_id) == workspace.id).values(trusted=False)
            )
    return workspace


async def listing(database: Database, paging: Paging) -> Page[Workspace]:
    async with database.transaction() as session:
        return await page(session, select(Workspace), paging, Workspace.name)


async def tier_of(session: Session, workspace: UUID) -> Tier | None:
    return (await session.exec(select(Tier).where(Workspace.id == workspace, Tier.name == Workspace.tier))).first()


async def _open(session: Session, workspace: Workspace, overage: int | None) -> bool:
    """False if the name is taken."""
    row = insert(Workspace).values(workspace.model_dump()).on_conflict_do_nothing()
    if new := (await session.exec(row.returning(col(Workspace.id)))).first():
        session.add(Account(workspace_id=workspace.id, overage=overage))
    return new is not None


async def _check_tier(session: Session, tier: str | None) -> None:
    if tier is not None and await session.get(Tier, tier, with_for_update={"read": True}) is None:
        raise NotFound("tier", tier)
