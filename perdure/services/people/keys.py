"""API keys. Only a key's hash is stored, and no key can make one that does more or lasts longer than itself."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from sqlmodel import col, select

from perdure.errors import Conflict, Forbidden, NotFound
from perdure.services import access, audit
from perdure.services.access import Caller, Scope
from perdure.store.database import Database, Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import ApiKey, User, now


def issue(session: Session, workspace: UUID, user: UUID, token: str, **terms: Any) -> ApiKey:
    session.add(key := ApiKey(workspace_id=workspace, user_id=user, digest=access.digest(token), **terms))
    key.ending = token[-4:] if key.kind == "key" and not key.from_settings else ""
    return key


async def create(
    database: Database, caller: Caller, name: str, scopes: list[Scope] | None, seconds: float | None
) -> tuple[ApiKey, str]:
    """A key for the caller. It is returned once, and never again."""
    own = caller.key
    assert own is not None
    for scope in scopes or ():
        caller.require(scope)
    expires_at = None if seconds is None else now() + timedelta(seconds=seconds)
    if own.expires_at and not caller.in_browser:
        if expires_at and expires_at > own.expires_at:
            raise Forbidden(f"A new key cannot outlast this one, which expires at {own.expires_at:%Y-%m-%d %H:%M} UTC.")
        expires_at = expires_at or own.expires_at
    terms = {"name": name, "scopes": own.scopes if scopes is None else sorted(set(scopes)), "expires_at": expires_at}
    async with database.transaction() as session:
        token = access.new_token("pd_")
        key = issue(session, caller.workspace, own.user_id, token, created_by=caller.name, **terms)
        audit.record(session, caller, "key.created", key.id, **terms)
    return key, token


def _visible(caller: Caller) -> Any:
    """An owner's view is all of the workspace's keys, and anyone else's their own."""
    query = select(ApiKey).where(ApiKey.workspace_id == caller.workspace, ApiKey.kind == "key")
    return (
        query if caller.may("members") else query.where(caller.key is not None and ApiKey.user_id == caller.key.user_id)
    )


async def listing(database: Database, caller: Caller, paging: Paging) -> tuple[Page[ApiKey], dict[UUID, str]]:
    """The keys, and the names of their users."""
    async with database.transaction() as session:
        found: Page[ApiKey] = await page(session, _visible(caller), paging, ApiKey.created_at, ApiKey.id)
        users = select(User.id, User.name).where(col(User.id).in_({key.user_id for key in found.items}))
        return found, dict((await session.exec(users)).all())


async def revoke(database: Database, caller: Caller, key_id: UUID) -> None:
    async with database.transaction() as session:
        if (key := (await session.exec(_visible(caller).where(ApiKey.id == key_id).with_for_update())).first()) is None:
            raise NotFound("key", key_id)
        if key.from_settings:
            raise Conflict("This key comes from PERDURE_OWNER_KEY. To revoke it, change that and restart the server.")
        if key.revoked_at is None:
            key.revoked_at = now()
            audit.record(session, caller, "key.revoked", key.id, name=key.name)
