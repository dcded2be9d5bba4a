"""Browser sessions. One is a key that lives in a cookie, expires, and can move between its user's workspaces."""

from dataclasses import replace
from datetime import timedelta
from uuid import UUID

from sqlalchemy import ColumnElement
from sqlmodel import col, delete, select, update

from perdure.errors import Forbidden, NotFound, Unauthorized
from perdure.services import access, audit
from perdure.services.access import Caller
from perdure.services.people import keys, members, passwords
from perdure.store.database import Database, Session
from perdure.store.tables import ApiKey, Invitation, Member, User, Workspace, now

LIFETIME = timedelta(days=14)
LINK_LIFETIME = timedelta(minutes=5)


async def open_to(session: Session, user: UUID) -> list[Workspace]:
    query = select(Workspace).where(Member.user_id == user, Member.signs_in, Member.workspace_id == Workspace.id)
    return list(await session.exec(query.order_by(col(Workspace.created_at))))


async def begin(session: Session, user: User, method: str, address: str | None, workspace: UUID | None = None) -> str:
    """Gives the cookie's value."""
    if workspace is None:
        if not (theirs := await open_to(session, user.id)):
            raise Forbidden("You are in no workspace. Ask an owner for an invitation.")
        workspace = theirs[0].id
    await session.exec(delete(ApiKey).where(*_sessions_of(user.id), col(ApiKey.expires_at) < now()))
    token = access.new_token()
    key = keys.issue(session, workspace, user.id, token, kind="session", name=method, expires_at=now() + LIFETIME)
    by = replace(audit.on_behalf(workspace, user.name, address), key=key)
    audit.record(session, by, "sign-in.succeeded", user.name, method=method)
    return token


async def with_password(database: Database, name: str, password: str, address: str | None) -> str:
    user = await passwords.verify(database, name, password, address)
    async with database.transaction() as session:
        await check_unchanged(session, user)
        return await begin(session, user, "password", address)


async def check_unchanged(session: Session, verified: User) -> None:
    """A sign-in that was under way must not outlive the change of password that was meant to end it."""
    if (await members.user_named(session, verified.name)).password != verified.password:
        raise Unauthorized("The password has just been changed. Sign in with the new one.")


async def make_link(database: Database, caller: Caller) -> str:
    """A token that signs the caller in, once."""
    if caller.key is None or caller.key.scopes is not None or (caller.key.expires_at and not caller.in_browser):
        raise Forbidden("A browser session can do all that you can, so this needs a key with no scopes and no expiry.")
    async with database.transaction() as session:
        if (member := await members.find(session, caller.workspace, caller.name)) is None or not member.signs_in:
            raise Forbidden(f"You have no sign-in yet. Get one with `perdure member invite {caller.name}`.")
        token = access.new_token()
        keys.issue(session, caller.workspace, member.user_id, token, kind="link", expires_at=now() + LINK_LIFETIME)
        audit.record(session, caller, "sign-in.link-made", caller.name)
    return token


async def with_link(database: Database, token: str, address: str | None) -> str:
    used = delete(ApiKey).where(col(ApiKey.digest) == access.digest(token), col(ApiKey.kind) == "link")
    used = used.where(col(ApiKey.expires_at) > now())
    async with database.transaction() as session:
        if (
            link := (await session.exec(used.returning(col(ApiKey.workspace_id), col(ApiKey.user_id)))).first()
        ) is None:
            raise Unauthorized("This link has been used, or is over five minutes old. `perdure open` makes another.")
        return await begin(session, await session.get_one(User, link[1]), "link", address, link[0])


async def end(database: Database, caller: Caller) -> None:
    assert caller.key is not None
    async with database.transaction() as session:
        await session.exec(delete(ApiKey).where(col(ApiKey.id) == caller.key.id))
        audit.record(session, caller, "sign-in.ended", caller.name)


async def switch(database: Database, caller: Caller, name: str) -> None:
    assert caller.key is not None
    async with database.transaction() as session:
        if (there := next((w for w in await open_to(session, caller.key.user_id) if w.name == name), None)) is None:
            raise NotFound("workspace", name)
        await session.exec(update(ApiKey).where(col(ApiKey.id) == caller.key.id).values(workspace_id=there.id))
        by = replace(caller, workspace=there.id)
        audit.record(session, by, "sign-in.succeeded", caller.name, method=caller.key.name)


async def account(database: Database, caller: Caller) -> tuple[User, list[Workspace]]:
    assert caller.key is not None
    async with database.transaction() as session:
        return await session.get_one(User, caller.key.user_id), await open_to(session, caller.key.user_id)


def needs_old_password(user: User, caller: Caller) -> bool:
    """Whoever came by a link holds an operator's key, which is proof enough."""
    return user.password is not None and not (caller.key and caller.key.name == "link")


async def change_password(database: Database, caller: Caller, old: str, new: str) -> None:
    assert caller.key is not None
    user, _ = await account(database, caller)
    if user.identity and not user.password:  # Or it would outlast their removal from the identity provider.
        raise Forbidden("You sign in through single sign-on, and so have no password here.")
    if needs_old_password(user, caller):
        await passwords.verify(database, caller.name, old, caller.address)
    password = await passwords.hashed(new)
    async with database.transaction() as session:
        await set_password(session, await members.user_named(session, caller.name), password, caller)


async def set_password(session: Session, user: User, password: str, by: Caller) -> None:
    """Ends the user's other sessions, and their links for a reset."""
    user.password = password
    await session.exec(delete(Invitation).where(col(Invitation.name) == user.name, col(Invitation.role).is_(None)))
    others = delete(ApiKey).where(*_sessions_of(user.id))
    await session.exec(others.where(col(ApiKey.id) != by.key.id) if by.key else others)
    for workspace in await open_to(session, user.id):
        audit.record(session, replace(by, workspace=workspace.id), "password.changed", user.name)


def _sessions_of(user: UUID) -> tuple[ColumnElement[bool], ...]:
    return col(ApiKey.user_id) == user, col(ApiKey.kind) != "key"
