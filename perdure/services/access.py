"""Who is calling, and what they may do: what both their role and their key's scopes allow."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, TypeAlias, cast, get_args
from uuid import UUID

from sqlmodel import col, select

from perdure.errors import Forbidden, TooMany, Unauthorized
from perdure.store import throttles
from perdure.store.database import Database, Session
from perdure.store.tables import ApiKey, Member, Tier, User, Workspace, now

Role: TypeAlias = Literal["viewer", "approver", "editor", "owner"]
"""Each may do all that those before it may."""
Scope: TypeAlias = Literal["read", "approve", "run", "graphs", "credentials", "keys", "credits", "members", "admin"]

LEAST_ROLE: dict[Scope, Role] = {
    "read": "viewer",
    "approve": "approver",
    "run": "editor",
    "graphs": "editor",
    "credentials": "editor",
    "keys": "editor",
    "credits": "owner",
    "members": "owner",
    "admin": "owner",
}

FIRST_WORKSPACE = "default"
"""Its owners are the installation's operators."""
FIRST_USER = "owner"
TEMPORAL_USER = "temporal"
"""Who a decision is recorded under when it comes as a signal, for which nobody has signed in."""

_USE_NOTED_EVERY = timedelta(minutes=1)
_RECHECK_EVERY = timedelta(seconds=3)


@dataclass(frozen=True)
class Caller:
    workspace: UUID
    name: str
    role: Role
    key: ApiKey | None = None
    """The key or session that they came with."""
    address: str | None = None
    workspace_name: str = ""
    scopes: list[Scope] | None = None
    """None for all that the role allows."""

    def has_role(self, role: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(role)

    def require_role(self, role: Role) -> None:
        if not self.has_role(role):
            raise Forbidden(f'This needs the role {role}, and "{self.name}" has the role {self.role}. Ask an owner.')

    def require(self, scope: Scope) -> None:
        if scope != "keys" or not self.in_browser:  # Or a viewer could never get a key.
            self.require_role(LEAST_ROLE[scope])
        if scope == "admin" and self.workspace_name != FIRST_WORKSPACE:
            raise Forbidden(f'This is for operators: the owners of the workspace "{FIRST_WORKSPACE}".')
        if self.scopes is not None and scope not in self.scopes:
            raise Forbidden(f'This needs a key with the scope "{scope}". Make one with `perdure key create`.')

    def may(self, scope: Scope) -> bool:
        try:
            self.require(scope)
        except Forbidden:
            return False
        return True

    @property
    def in_browser(self) -> bool:
        return self.key is not None and self.key.kind == "session"


def new_token(prefix: str = "") -> str:
    return prefix + secrets.token_urlsafe(32)


def digest(token: str) -> str:
    """Tokens are long and random, so a plain hash protects them."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


async def authenticate(database: Database, token: str | None, kind: str = "key", address: str | None = None) -> Caller:
    """Counts the request against its workspace's tier."""
    if not token:
        raise Unauthorized('Send an API key as "Authorization: Bearer KEY". `perdure token` prints the owner\'s.')
    async with database.transaction() as session:
        caller, rate = await _identify(session, kind, address, ApiKey.digest == digest(token))
        if rate and (wait := await throttles.take(session, throttles.Limit(f"api/{caller.workspace}", rate, 60))):
            raise TooMany(f"The workspace's tier allows {rate:,} requests a minute. Slow down.", after=wait)
        if (key := caller.key) and (key.last_used_at is None or now() - key.last_used_at > _USE_NOTED_EVERY):
            key.last_used_at = now()
    return caller


class KeyWatch:
    """For a stream or a long wait, which outlasts the check that let it begin."""

    def __init__(self, database: Database, caller: Caller) -> None:
        self._database, self._key, self._checked = database, caller.key, now()

    async def check(self) -> None:
        if (key := self._key) and now() - self._checked > _RECHECK_EVERY:
            async with self._database.transaction() as session:
                await _identify(
                    session, key.kind, None, (ApiKey.id == key.id) & (ApiKey.workspace_id == key.workspace_id)
                )
            self._checked = now()


_MEMBERSHIP = (
    select(ApiKey, Member.role, User.name, Workspace.name)
    .add_columns(col(Tier.requests_per_minute))
    .join(Member, (col(Member.workspace_id) == ApiKey.workspace_id) & (col(Member.user_id) == ApiKey.user_id))
    .join(User, col(User.id) == ApiKey.user_id)
    .join(Workspace, col(Workspace.id) == ApiKey.workspace_id)
    .outerjoin(Tier, col(Tier.name) == Workspace.tier)
)


async def _identify(session: Session, kind: str, address: str | None, match: Any) -> tuple[Caller, int | None]:
    """The holder of the key that matches, and the requests a minute that their workspace may make."""
    found = (await session.exec(cast(Any, _MEMBERSHIP).where(match, ApiKey.kind == kind))).first()
    if found is None or (ended := _ended(found[0])):
        if kind != "key":
            raise Unauthorized("You are not signed in, or your session has ended. Sign in again.")
        if found is None:
            raise Unauthorized("The API key is not known here. `perdure token` prints the owner's.")
        raise Unauthorized(f"The API key {ended}. Ask for another, or make one with `perdure key create`.")
    key, role, name, workspace_name, rate = found
    return Caller(key.workspace_id, name, role, key, address, workspace_name, key.scopes), rate


def _ended(key: ApiKey) -> str | None:
    def at(moment: datetime) -> str:
        return f"{moment:%Y-%m-%d %H:%M:%S} UTC"

    if key.revoked_at:
        return f"was revoked at {at(key.revoked_at)}"
    return f"expired at {at(key.expires_at)}" if key.expires_at and key.expires_at <= now() else None
