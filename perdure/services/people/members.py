"""The members of a workspace. Changes take its row's lock, so that two owners cannot remove each other."""

from uuid import UUID

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, delete, select

from perdure.errors import Conflict, NotFound
from perdure.services import access, audit
from perdure.services.access import Caller, Role
from perdure.services.credentials import stored
from perdure.services.people import keys
from perdure.services.platform import Platform
from perdure.store.database import Database, Session
from perdure.store.tables import ApiKey, Invitation, KeptValue, Member, Memory, User, Workspace


async def listing(session: Session, workspace: UUID) -> list[tuple[str, Member]]:
    query = select(User.name, Member).where(Member.workspace_id == workspace, Member.user_id == User.id)
    return [(name, member) for name, member in await session.exec(query.order_by(User.name))]


async def find(session: Session, workspace: UUID, name: str) -> Member | None:
    query = select(Member).where(Member.workspace_id == workspace, Member.user_id == User.id, User.name == name)
    return (await session.exec(query)).first()


async def user_named(session: Session, name: str) -> User:
    """Locked, and created if there is none."""
    await session.exec(insert(User).values(User(name=name).model_dump()).on_conflict_do_nothing())
    return (await session.exec(select(User).where(User.name == name).with_for_update(key_share=True))).one()


async def admit(session: Session, workspace: UUID, name: str, role: str) -> Member:
    """Someone who is a member already keeps their role."""
    user = await user_named(session, name)
    if (member := await session.get(Member, (workspace, user.id))) is None:
        session.add(member := Member(workspace_id=workspace, user_id=user.id, role=role))
    return member


def check_free(name: str) -> None:
    if name in (access.FIRST_USER, access.TEMPORAL_USER):
        raise Conflict(f'The name "{name}" is reserved. Choose another.')


async def add(database: Database, caller: Caller, name: str, role: Role | None) -> tuple[Member, str]:
    """Gives a user a new key, and a role unless they keep theirs. The key is returned once, and never again."""
    async with database.transaction() as session:
        await _begin_change(session, caller, name)
        member = await admit(session, caller.workspace, name, role or "approver")
        if member.signs_in:
            advice = f"To change their role, use `perdure member role {name} ROLE`."
            raise Conflict(f'"{name}" signs in, and makes their own keys. {advice}')
        if role:
            await _give_role(session, member, name, role)
        return member, first_key(session, caller, member, name)


def first_key(session: Session, by: Caller, member: Member, name: str) -> str:
    token = access.new_token("pd_")
    key = keys.issue(session, member.workspace_id, member.user_id, token, created_by=by.name)
    audit.record(session, by, "member.added", name, role=member.role, key=key.id)
    return token


async def set_role(database: Database, caller: Caller, name: str, role: Role) -> Member:
    async with database.transaction() as session:
        await _begin_change(session, caller, name)
        if (member := await find(session, caller.workspace, name)) is None:
            raise NotFound("member", name)
        if member.role != role:
            audit.record(session, caller, "member.changed", name, role=role, before=member.role)
            await _give_role(session, member, name, role)
    return member


async def remove(platform: Platform, caller: Caller, name: str) -> None:
    """With them go their keys, sessions, own credentials, memories and values, and invitations to and from them."""
    workspace = caller.workspace
    async with platform.database.transaction() as session:
        await _begin_change(session, caller, name)
        if (member := await find(session, workspace, name)) is None:
            raise NotFound("member", name)
        user = await user_named(session, name)
        await session.delete(member)
        await session.exec(delete(ApiKey).where(col(ApiKey.workspace_id) == workspace, col(ApiKey.user_id) == user.id))
        theirs = (col(Invitation.name) == name) | (col(Invitation.invited_by) == name)
        await session.exec(delete(Invitation).where(col(Invitation.workspace_id) == workspace, theirs))
        if not (await session.exec(select(Member).where(Member.user_id == user.id, Member.signs_in))).first():
            user.password = user.identity = None  # The name is free for whoever is invited under it next.
            await session.exec(delete(Invitation).where(col(Invitation.name) == name, col(Invitation.role).is_(None)))
        for table in (Memory, KeptValue):
            await session.exec(delete(table).filter_by(workspace_id=workspace, scope="user", holder=name))
        dropped = await stored.drop_all_of(session, workspace, name)
        audit.record(session, caller, "member.removed", name)
    for credential in dropped:
        await stored.discard_secret(platform, credential)


async def _give_role(session: Session, member: Member, name: str, role: Role) -> None:
    if member.role == "owner" != role:  # Or a link that they had kept would make them one again.
        theirs = (col(Invitation.workspace_id) == member.workspace_id, col(Invitation.invited_by) == name)
        await session.exec(delete(Invitation).where(*theirs))
    member.role = role


async def _begin_change(session: Session, caller: Caller, name: str) -> None:
    check_free(name)
    if name == caller.name:
        raise Conflict(f'"{name}" is you. Another owner can change your role or remove you.')
    await session.get(Workspace, caller.workspace, with_for_update={"key_share": True})
    if caller.key and ((own := await find(session, caller.workspace, caller.name)) is None or own.role != "owner"):
        raise Conflict("You are no longer an owner of this workspace.")
