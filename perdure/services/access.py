"""Who is calling, and what they may do. A key is stored only as its hash."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args
from uuid import UUID

from sqlalchemy import text
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, delete, select

from perdure.errors import Conflict, Forbidden, NotFound, Unauthorized
from perdure.store.database import Database, Session
from perdure.store.tables import Account, ApiKey, Member, User, Workspace

Role: TypeAlias = Literal["viewer", "approver", "editor", "owner"]
"""Each may do all that those before it may."""

FIRST_WORKSPACE = "default"
FIRST_USER = "owner"
TEMPORAL_USER = "temporal"
"""Who a decision is recorded under when it comes as a signal, for which nobody has signed in."""


@dataclass(frozen=True)
class Caller:
    workspace: UUID
    name: str
    role: Role

    def require(self, role: Role) -> None:
        roles = get_args(Role)
        if roles.index(self.role) < roles.index(role):
            raise Forbidden(f'This needs the role {role}, and "{self.name}" has the role {self.role}. Ask an owner.')


def _digest(key: str) -> str:
    """Keys are long and random, so a plain hash protects them."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


async def authenticate(database: Database, key: str | None) -> Caller:
    if not key:
        raise Unauthorized('Send an API key as "Authorization: Bearer KEY". `perdure token` prints the owner\'s.')
    query = select(Member.workspace_id, User.name, Member.role).where(
        ApiKey.digest == _digest(key),
        Member.workspace_id == ApiKey.workspace_id,
        Member.user_id == ApiKey.user_id,
        User.id == ApiKey.user_id,
    )
    async with database.transaction() as session:
        found = (await session.exec(query)).first()
    if found is None:
        raise Unauthorized("The API key is not known here. `perdure token` prints the owner's.")
    return Caller(found[0], found[1], cast(Role, found[2]))


async def ensure_owner(database: Database, key: str) -> None:
    """Makes sure that the first workspace exists, and that this key, in place of any earlier one, opens it."""
    async with database.transaction() as session:
        await (await session.connection()).execute(text("SELECT pg_advisory_xact_lock(hashtext('perdure.owner'))"))
        workspace = (await session.exec(select(Workspace).where(Workspace.name == FIRST_WORKSPACE))).first()
        workspace = workspace or await create_workspace(session, FIRST_WORKSPACE)
        if not (await session.exec(select(ApiKey.id).where(ApiKey.digest == _digest(key)))).first():
            await session.exec(delete(ApiKey).where(col(ApiKey.from_settings)))
            await _admit(session, workspace.id, FIRST_USER, "owner", key, from_settings=True)


async def create_workspace(session: Session, name: str) -> Workspace:
    session.add(workspace := Workspace(name=name))
    await session.flush()
    session.add(Account(workspace_id=workspace.id))
    return workspace


async def add_member(database: Database, caller: Caller, name: str, role: Role) -> str:
    """Gives a user a role and a new key. The key is returned once, and never again."""
    _check_other(caller, name)
    key = "pd_" + secrets.token_urlsafe(32)
    async with database.transaction() as session:
        await _admit(session, caller.workspace, name, role, key)
    return key


async def remove_member(database: Database, caller: Caller, name: str) -> None:
    _check_other(caller, name)
    async with database.transaction() as session:
        user = (await session.exec(select(User).where(User.name == name))).first()
        if user is None or (member := await session.get(Member, (caller.workspace, user.id))) is None:
            raise NotFound("member", name)
        await session.delete(member)
        await session.exec(
            delete(ApiKey).where(col(ApiKey.workspace_id) == caller.workspace, col(ApiKey.user_id) == user.id)
        )


async def members(session: Session, workspace: UUID) -> list[tuple[str, Role]]:
    query = select(User.name, Member.role).where(Member.workspace_id == workspace, Member.user_id == User.id)
    return [(name, cast(Role, role)) for name, role in await session.exec(query.order_by(User.name))]


def _check_other(caller: Caller, name: str) -> None:
    if name in (caller.name, FIRST_USER, TEMPORAL_USER):
        raise Conflict(f'"{name}" is reserved, or is you. Choose another name.')


async def _admit(
    session: Session, workspace: UUID, name: str, role: Role, key: str, *, from_settings: bool = False
) -> None:
    await session.exec(insert(User).values(User(name=name).model_dump()).on_conflict_do_nothing())
    user = (await session.exec(select(User.id).where(User.name == name))).one()
    member = insert(Member).values(workspace_id=workspace, user_id=user, role=role)
    await session.exec(member.on_conflict_do_update(index_elements=["workspace_id", "user_id"], set_={"role": role}))
    session.add(ApiKey(workspace_id=workspace, user_id=user, digest=_digest(key), from_settings=from_settings))
