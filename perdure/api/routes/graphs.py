from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel

from perdure.api.common import MAX_NUMBER, App, Editor, Listing, Pages, Viewer
from perdure.graph import reading
from perdure.services import graphs

router = APIRouter(tags=["graphs"])

_DOCUMENT = {"schema": {"type": "object", "description": "A graph, in the format of docs/graphs.md."}}


class GraphSummary(BaseModel):
    name: str
    version: int
    updated_at: datetime


class GraphView(BaseModel):
    name: str
    version: int
    document: dict[str, Any]
    created_at: datetime


@router.post(
    "/graphs",
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": _DOCUMENT, "application/yaml": _DOCUMENT}}
    },
)
async def save_graph(request: Request, caller: Editor, app: App) -> graphs.Saved:
    """Store a graph, and make it the version that runs by default. The same content again gives the same version."""
    content = bytearray()
    async for part in request.stream():
        if len(content) <= reading.MAX_BYTES:
            content += part
    return await graphs.save(app, caller.workspace, bytes(content))


@router.get("/graphs")
async def list_graphs(caller: Viewer, app: App, paging: Pages) -> Listing[GraphSummary]:
    page = await graphs.listing(app, caller.workspace, paging)
    return Listing(items=[GraphSummary(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.get("/graphs/{name}")
async def read_graph(
    name: str, caller: Viewer, app: App, version: Annotated[int | None, Query(ge=1, le=MAX_NUMBER)] = None
) -> GraphView:
    """Return a graph as it was saved."""
    return GraphView(**(await graphs.get(app, caller.workspace, name, version)).model_dump())
