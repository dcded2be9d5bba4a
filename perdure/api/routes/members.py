from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.api.common import App, Body, Listing, Owner, Viewer
from perdure.graph.model import UserName
from perdure.services import access

router = APIRouter(tags=["members"])


class NewMember(Body):
    name: UserName
    role: access.Role


class Member(BaseModel):
    name: str
    role: access.Role


class AddedMember(Member):
    key: str = Field(description="A new API key. It is not shown again.")


@router.post("/members")
async def add_member(body: NewMember, caller: Owner, app: App) -> AddedMember:
    """Give a user a role in this workspace, and a key."""
    return AddedMember(
        name=body.name, role=body.role, key=await access.add_member(app.database, caller, body.name, body.role)
    )


@router.get("/members")
async def list_members(caller: Viewer, app: App) -> Listing[Member]:
    async with app.database.transaction() as session:
        found = await access.members(session, caller.workspace)
    return Listing(items=[Member(name=name, role=role) for name, role in found])


@router.delete("/members/{name}", status_code=204)
async def remove_member(name: str, caller: Owner, app: App) -> None:
    """Remove a user from this workspace, with all their keys to it."""
    await access.remove_member(app.database, caller, name)
