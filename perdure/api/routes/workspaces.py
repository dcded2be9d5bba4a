from datetime import datetime
from decimal import Decimal
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.api.common import App, Body, Listing, Operator, Pages, PublicUrl
from perdure.api.pages.signing_in import invitation_url
from perdure.graph.model import Credits, Name, UserName
from perdure.services.money import tiers
from perdure.services.people import workspaces
from perdure.store.tables import Tier

router = APIRouter(tags=["operators"])

_Count = Annotated[int, Field(ge=1, le=10**7)]
_TIER = "With null, its own owners keep its books."


class NewWorkspace(Body):
    name: Name
    owner: UserName
    tier: Name | None = Field(default="standard", description=_TIER)
    overage: Credits | None = Field(default=0, description="How far its balance may go below zero; null for no limit.")


class Placement(Body):
    tier: Name | None = Field(description=_TIER)


class WorkspaceView(BaseModel):
    name: str
    tier: str | None
    created_at: datetime


class CreatedWorkspace(WorkspaceView):
    key: str = Field(description="An API key for its owner.")
    invitation: str = Field(description="A link with which its owner signs in.")


class TierTerms(Body):
    rate: float = Field(default=1, ge=0, le=1000, description="What every price is multiplied by.")
    concurrent_runs: _Count | None = Field(default=None, description="Runs that only wait do not count.")
    requests_per_minute: _Count | None = None


class TierView(TierTerms):
    name: str


def tier_view(tier: Tier) -> TierView:
    return TierView(**tier.model_dump(exclude={"rate"}), rate=float(tier.rate))


@router.post("/workspaces")
async def create_workspace(body: NewWorkspace, caller: Operator, app: App, base: PublicUrl) -> CreatedWorkspace:
    workspace, key, token = await workspaces.create(
        app.database, caller, body.name, body.owner, body.tier, body.overage
    )
    return CreatedWorkspace(**workspace.model_dump(), key=key, invitation=invitation_url(base, token))


@router.get("/workspaces")
async def list_workspaces(caller: Operator, app: App, paging: Pages) -> Listing[WorkspaceView]:
    page = await workspaces.listing(app.database, paging)
    return Listing(items=[WorkspaceView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.patch("/workspaces/{name}")
async def change_workspace(name: str, body: Placement, caller: Operator, app: App) -> WorkspaceView:
    """Move a workspace to another tier."""
    return WorkspaceView(**(await workspaces.set_tier(app.database, caller, name, body.tier)).model_dump())


@router.put("/tiers/{name}")
async def put_tier(name: Name, body: TierTerms, caller: Operator, app: App) -> TierView:
    tier = Tier(name=name, rate=Decimal(str(body.rate)), **body.model_dump(exclude={"rate"}))
    await tiers.put(app.database, caller, tier)
    return tier_view(tier)


@router.get("/tiers")
async def list_tiers(caller: Operator, app: App, paging: Pages) -> Listing[TierView]:
    page = await tiers.listing(app.database, paging)
    return Listing(items=list(map(tier_view, page.items)), next_cursor=page.next_cursor)


@router.delete("/tiers/{name}", status_code=204)
async def delete_tier(name: str, caller: Operator, app: App) -> None:
    await tiers.remove(app.database, caller, name)
