from datetime import datetime
from uuid import UUID

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.api.common import App, Body, Listing, Operator, Owner, Pages, PublicUrl, Viewer
from perdure.api.pages.signing_in import invitation_url
from perdure.graph.model import UserName
from perdure.services.access import Role
from perdure.services.people import invitations, members

router = APIRouter(tags=["members"])


class NewMember(Body):
    name: UserName
    role: Role | None = Field(default=None, description="If unset, the role that they have, or else approver.")


class NewRole(Body):
    role: Role


class Member(BaseModel):
    name: str
    role: Role
    signs_in: bool = Field(default=False, description="Whether they can use a browser, and not only keys.")


class AddedMember(Member):
    key: str = Field(description="A new API key. It is not shown again.")


class InvitationView(BaseModel):
    id: UUID
    name: str
    role: Role | None = Field(description="Null for a link that resets a password.")
    invited_by: str
    expires_at: datetime


class InvitationLink(InvitationView):
    url: str = Field(description="Give it to that person alone. It works once, and is not shown again.")


@router.post("/members")
async def add_member(body: NewMember, caller: Owner, app: App) -> AddedMember:
    """Give a user or a program a role in this workspace, and a key."""
    member, key = await members.add(app.database, caller, body.name, body.role)
    return AddedMember(name=body.name, key=key, **member.model_dump())


@router.get("/members")
async def list_members(caller: Viewer, app: App) -> Listing[Member]:
    async with app.database.transaction() as session:
        found = await members.listing(session, caller.workspace)
    return Listing(items=[Member(name=name, **member.model_dump()) for name, member in found])


@router.patch("/members/{name}")
async def change_member(name: str, body: NewRole, caller: Owner, app: App) -> Member:
    """Change a member's role. It holds at once for all their keys."""
    return Member(name=name, **(await members.set_role(app.database, caller, name, body.role)).model_dump())


@router.delete("/members/{name}", status_code=204)
async def remove_member(name: str, caller: Owner, app: App) -> None:
    """Remove a user from this workspace, with their keys to it and their own credentials in it."""
    await members.remove(app, caller, name)


@router.post("/invitations")
async def invite(body: NewMember, caller: Owner, app: App, base: PublicUrl) -> InvitationLink:
    """Make a link with which a person joins this workspace and signs in."""
    invitation, token = await invitations.invite(app.database, caller, body.name, body.role)
    return InvitationLink(**invitation.model_dump(), url=invitation_url(base, token))


@router.get("/invitations")
async def list_invitations(caller: Owner, app: App, paging: Pages) -> Listing[InvitationView]:
    """List the invitations that are still open."""
    page = await invitations.listing(app.database, caller.workspace, paging)
    return Listing(items=[InvitationView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.delete("/invitations/{invitation_id}", status_code=204)
async def withdraw_invitation(invitation_id: UUID, caller: Owner, app: App) -> None:
    await invitations.withdraw(app.database, caller, invitation_id)


@router.post("/users/{name}/reset")
async def reset_password(name: str, caller: Operator, app: App, base: PublicUrl) -> InvitationLink:
    """For operators: make a link with which a user of any workspace chooses a new password."""
    invitation, token = await invitations.reset(app.database, caller, name)
    return InvitationLink(**invitation.model_dump(), url=invitation_url(base, token))
