"""Invitations: links that work once, and open a workspace to a user's browser.

A name that can already sign in must prove that it is theirs, so an invitation never leads to other workspaces.
"""

from datetime import timedelta
from uuid import UUID

from sqlmodel import col, delete, select

from perdure.errors import Conflict, NotFound, PerdureError
from perdure.services import access, audit
from perdure.services.access import Caller, Role
from perdure.services.people import members, passwords, sessions
from perdure.store.database import Database, Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Invitation, User, Workspace, now

LIFETIME = timedelta(days=7)
RESET_LIFETIME = timedelta(days=1)


class Gone(PerdureError):
    status = 404
    code = "not-found"

    def __init__(self) -> None:
        super().__init__("This link has been used, has expired or was withdrawn. Ask for another.")


async def issue(session: Session, by: Caller, name: str, role: str | None) -> tuple[Invitation, str]:
    """It takes the place of any earlier one for the name."""
    await members.user_named(session, name)
    same_kind = col(Invitation.role).is_(None) if role is None else col(Invitation.role).is_not(None)
    here = (col(Invitation.workspace_id) == by.workspace, col(Invitation.name) == name, same_kind)
    await session.exec(delete(Invitation).where(*here))
    token = access.new_token()
    invitation = Invitation(
        workspace_id=by.workspace,
        name=name,
        role=role,
        digest=access.digest(token),
        invited_by=by.name,
        expires_at=now() + (LIFETIME if role else RESET_LIFETIME),
    )
    session.add(invitation)
    audit.record(session, by, "invitation.made" if role else "password.reset-link-made", name, role=role)
    return invitation, token


async def invite(database: Database, caller: Caller, name: str, role: Role | None) -> tuple[Invitation, str]:
    members.check_free(name)
    async with database.transaction() as session:
        member = await members.find(session, caller.workspace, name)
        if member and member.signs_in:
            raise Conflict(f'"{name}" can sign in already. An operator can reset their password.')
        if member and role not in (None, member.role):
            raise Conflict(f'"{name}" has the role {member.role}. Change it with `perdure member role {name} {role}`.')
        return await issue(session, caller, name, member.role if member else role or "approver")


async def reset(database: Database, caller: Caller, name: str) -> tuple[Invitation, str]:
    async with database.transaction() as session:
        user = (await session.exec(select(User).where(User.name == name))).first()
        if user is None or not await sessions.open_to(session, user.id):
            raise NotFound("user who signs in called", name)
        return await issue(session, caller, name, None)


async def listing(database: Database, workspace: UUID, paging: Paging) -> Page[Invitation]:
    query = select(Invitation).where(Invitation.workspace_id == workspace, Invitation.expires_at > now())
    async with database.transaction() as session:
        return await page(session, query, paging, Invitation.created_at, Invitation.id)


async def withdraw(database: Database, caller: Caller, invitation_id: UUID) -> None:
    async with database.transaction() as session:
        invitation = await session.get(Invitation, invitation_id, with_for_update=True)
        if invitation is None or invitation.workspace_id != caller.workspace:
            raise NotFound("invitation", invitation_id)
        await session.delete(invitation)
        audit.record(session, caller, "invitation.withdrawn", invitation.name)


async def find(session: Session, token: str) -> tuple[Invitation, User]:
    """Both locked, the user first."""
    query = select(Invitation).where(Invitation.digest == access.digest(token), Invitation.expires_at > now())
    if invitation := (await session.exec(query)).first():
        user = await members.user_named(session, invitation.name)
        if (await session.exec(query.with_for_update())).first():
            return invitation, user
    raise Gone


async def describe(database: Database, token: str) -> tuple[Invitation, User, Workspace]:
    async with database.transaction() as session:
        invitation, user = await find(session, token)
        return invitation, user, await session.get_one(Workspace, invitation.workspace_id)


def chooses_password(invitation: Invitation, user: User) -> bool:
    return invitation.role is None or not (user.password or user.identity)


async def accept(database: Database, token: str, password: str, address: str | None) -> str:
    """Signs the invited user in, and gives the cookie's value."""
    invitation, seen, _ = await describe(database, token)
    if choosing := chooses_password(invitation, seen):
        password = await passwords.hashed(password)
    else:
        seen = await passwords.verify(database, seen.name, password, address)
    async with database.transaction() as session:
        invitation, user = await find(session, token)
        if (user.password, user.identity) != (seen.password, seen.identity):
            raise Conflict("How this user signs in has just changed. Open the link again.")
        await use(session, invitation, address)
        if choosing:
            user.identity = None  # A reset leaves whoever had the name before no way in.
            by = audit.on_behalf(invitation.workspace_id, user.name, address)
            await sessions.set_password(session, user, password, by)
        return await sessions.begin(
            session, user, "password", address, invitation.workspace_id if invitation.role else None
        )


async def use(session: Session, invitation: Invitation, address: str | None) -> None:
    await session.delete(invitation)
    if invitation.role:
        member = await members.admit(session, invitation.workspace_id, invitation.name, invitation.role)
        member.signs_in = True
        by = audit.on_behalf(invitation.workspace_id, invitation.name, address)
        audit.record(session, by, "invitation.accepted", invitation.name, role=member.role, by=invitation.invited_by)
