from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from perdure.api.common import App, Body, Listing, Operator, Pages, Runner, Viewer, body_within
from perdure.blocks.storage import WorkspaceFile
from perdure.graph.durations import Duration, seconds
from perdure.graph.inputs import MAX_FILE_BYTES
from perdure.services.storage import files
from perdure.store.contents import Usage

router = APIRouter(tags=["files"])

_OCTETS = "application/octet-stream"
_BYTES: dict[str, Any] = {"content": {_OCTETS: {"schema": {"type": "string", "format": "binary"}}}}
_Limit = Annotated[int | None, Field(ge=0, le=10**18, description="With null, the installation's default.")]


class UsageView(BaseModel):
    bytes: int
    count: int
    max_bytes: int
    max_count: int


class Pruning(Body):
    older_than: Duration = Field(description="Only what no run has stored for this long. `0s` takes all.")


class Pruned(BaseModel):
    bytes: int
    count: int


class Quota(Body):
    bytes: _Limit = None
    count: _Limit = None


def _usage(found: Usage) -> UsageView:
    return UsageView(bytes=found.size, count=found.count, max_bytes=found.max_size, max_count=found.max_count)


def _download(name: str, content: bytes) -> Response:
    """Anyone's bytes, from the origin that holds our sessions: a browser must save them, and never show or run them."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Response(content, headers=headers, media_type=_OCTETS)


@router.get("/files")
async def list_files(caller: Viewer, app: App, paging: Pages, prefix: str = "") -> Listing[WorkspaceFile]:
    page = await files.listing(app, caller.workspace, prefix, paging)
    return Listing(items=list(map(files.view, page.items)), next_cursor=page.next_cursor)


@router.put("/files/{path:path}", openapi_extra={"requestBody": _BYTES})
async def put_file(path: str, request: Request, caller: Runner, app: App) -> WorkspaceFile:
    """Store the body under a path, in place of any file that is there."""
    return await files.put(app, caller, path, await body_within(request, MAX_FILE_BYTES))


@router.get("/files/{path:path}", response_class=Response, responses={200: _BYTES})
async def download_file(path: str, caller: Viewer, app: App) -> Response:
    return _download(path.rpartition("/")[2], await files.read(app, caller.workspace, path))


@router.delete("/files/{path:path}", status_code=204)
async def delete_file(path: str, caller: Runner, app: App) -> None:
    await files.delete(app, caller, path)


@router.get("/contents/{file}", response_class=Response, responses={200: _BYTES})
async def download_content(
    file: str, caller: Viewer, app: App, name: Annotated[str | None, Query(max_length=500)] = None
) -> Response:
    """Download by the `file` of a reference, such as one in a run's outputs."""
    return _download(name or file, await files.content(app, caller.workspace, file))


@router.get("/storage")
async def read_usage(caller: Viewer, app: App) -> UsageView:
    """Return how much of its quota for files the workspace uses."""
    return _usage(await files.usage(app, caller.workspace))


@router.post("/storage/prune")
async def prune_files(body: Pruning, caller: Runner, app: App) -> Pruned:
    """Delete the files that ended runs were given or made, and that have no path."""
    size, count = await files.prune(app, caller, seconds(body.older_than))
    return Pruned(bytes=size, count=count)


@router.put("/workspaces/{name}/file-quota", tags=["operators"])
async def put_file_quota(name: str, body: Quota, caller: Operator, app: App) -> UsageView:
    """Set a workspace's quota for files. A limit that is left out stays as it is."""
    limits = {"size" if key == "bytes" else key: most for key, most in body.model_dump(exclude_unset=True).items()}
    return _usage(await files.set_quota(app, caller, name, limits))
