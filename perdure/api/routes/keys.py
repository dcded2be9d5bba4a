from datetime import datetime
from uuid import UUID

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.api.common import Anyone, App, Body, KeyMaker, Listing, Operator, Pages, PublicUrl, Viewer
from perdure.api.pages.signing_in import link_url
from perdure.graph.durations import PositiveDuration, seconds
from perdure.graph.model import Name
from perdure.services.access import LEAST_ROLE, Role, Scope
from perdure.services.people import keys, sessions

router = APIRouter(tags=["keys"])


class Me(BaseModel):
    name: str
    workspace: str
    role: Role
    scopes: list[Scope] = Field(description="What both the role and the key allow.")


class Link(BaseModel):
    url: str


class NewKey(Body):
    name: Name
    scopes: list[Scope] | None = Field(default=None, min_length=1, description="If unset, those of the caller's key.")
    expires_in: PositiveDuration | None = Field(default=None, description="If unset, it ends with the caller's key.")


class KeyView(BaseModel):
    id: UUID
    name: str
    user: str
    ending: str = Field(description="The key's last characters.")
    scopes: list[Scope] | None = Field(description="Null for all that its user's role allows.")
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    last_used_at: datetime | None = Field(description="To within a minute.")


class CreatedKey(KeyView):
    key: str = Field(description="It is not shown again.")


@router.get("/me")
async def read_me(caller: Anyone) -> Me:
    """Say whose key or session this is."""
    scopes = [scope for scope in LEAST_ROLE if caller.may(scope)]
    return Me(name=caller.name, workspace=caller.workspace_name, role=caller.role, scopes=scopes)


@router.post("/me/sign-in-link")
async def make_sign_in_link(caller: Operator, app: App, base: PublicUrl) -> Link:
    """For operators: make a link that signs a browser in as the caller, once, within five minutes."""
    return Link(url=link_url(base, await sessions.make_link(app.database, caller)))


@router.post("/keys")
async def create_key(body: NewKey, caller: KeyMaker, app: App) -> CreatedKey:
    """Make a key for the caller. It can neither do more nor last longer than the key that makes it."""
    life = seconds(body.expires_in) if body.expires_in else None
    key, token = await keys.create(app.database, caller, body.name, body.scopes, life)
    return CreatedKey(**key.model_dump(), user=caller.name, key=token)


@router.get("/keys")
async def list_keys(caller: Viewer, app: App, paging: Pages) -> Listing[KeyView]:
    """List the caller's keys or, for an owner, all of the workspace's."""
    page, users = await keys.listing(app.database, caller, paging)
    items = [KeyView(**key.model_dump(), user=users[key.user_id]) for key in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.delete("/keys/{key_id}", status_code=204)
async def revoke_key(key_id: UUID, caller: KeyMaker, app: App) -> None:
    """Revoke a key. Its open streams end within seconds."""
    await keys.revoke(app.database, caller, key_id)
