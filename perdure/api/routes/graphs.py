from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from perdure.api.common import MAX_NUMBER, App, Author, Listing, Pages, Viewer, body_within
from perdure.graph import reading
from perdure.services import graphs
from perdure.services.credentials import needs

router = APIRouter(tags=["graphs"])

_DOCUMENT = {"schema": {"type": "object", "description": "A graph, in the format of docs/graphs.md."}}
_Version = Annotated[int | None, Query(ge=1, le=MAX_NUMBER)]


class GraphSummary(BaseModel):
    name: str
    version: int
    updated_at: datetime


class GraphView(BaseModel):
    name: str
    version: int
    document: dict[str, Any]
    created_at: datetime


class NeedView(BaseModel):
    name: str
    provider: str
    key_variable: str | None = Field(description="The environment variable that usually holds such a key.")
    stored: bool
    command: str | None = Field(description="What makes it usable, if it is not.")


@router.post(
    "/graphs",
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": _DOCUMENT, "application/yaml": _DOCUMENT}}
    },
)
async def save_graph(request: Request, caller: Author, app: App) -> graphs.Saved:
    """Store a graph, and make it the version that runs by default. The same content again gives the same version."""
    return await graphs.save(app, caller, await body_within(request, reading.MAX_BYTES))


@router.get("/graphs")
async def list_graphs(caller: Viewer, app: App, paging: Pages) -> Listing[GraphSummary]:
    page = await graphs.listing(app, caller.workspace, paging)
    return Listing(items=[GraphSummary(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.get("/graphs/{name}")
async def read_graph(name: str, caller: Viewer, app: App, version: _Version = None) -> GraphView:
    """Return a graph as it was saved."""
    return GraphView(**(await graphs.get(app, caller.workspace, name, version)).model_dump())


@router.get("/graphs/{name}/credentials")
async def list_needs(name: str, caller: Viewer, app: App, version: _Version = None) -> Listing[NeedView]:
    """List the credentials that a run of a graph needs, and whether the caller has them."""
    version = await graphs.version_of(app, caller.workspace, name, version)
    program = await app.plans.of_version(caller.workspace, name, version)
    rows = await needs.at_hand(app, caller.workspace, caller.name)
    return Listing(
        items=[
            NeedView(
                name=need.name,
                provider=need.provider.name,
                key_variable=need.provider.key_variable,
                stored=need.name in rows,
                command=need.fault.command if need.fault else None,
            )
            for need in needs.of_plan(app, program.plan, rows)
        ]
    )
