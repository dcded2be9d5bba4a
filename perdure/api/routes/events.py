import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Header, Query, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from perdure.api.common import App, Listing, Viewer
from perdure.errors import Unauthorized, Unavailable
from perdure.services import runs
from perdure.store.tables import Event

router = APIRouter(tags=["runs"])

_After = Annotated[int, Query(ge=0, lt=2**63, description="The id of the last event already seen.")]
_PAGE = 1000
_TRY_AGAIN_LATER = 1013


class EventView(BaseModel):
    id: int
    type: str
    step: str | None
    node: str | None
    data: dict[str, Any]
    at: datetime


def _view(event: Event) -> EventView:
    return EventView(id=event.id, type=event.type, step=event.step, node=event.node, data=event.data or {}, at=event.at)


@router.get(
    "/runs/{run_id}/events", response_model=Listing[EventView], responses={200: {"content": {"text/event-stream": {}}}}
)
async def read_events(
    run_id: UUID,
    caller: Viewer,
    app: App,
    after: _After = 0,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
    last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0,
) -> Any:
    """Stream a run's events until it ends, as server-sent events or, on an upgrade, over a WebSocket.

    With `Accept: application/json`, give those stored so far; `next_cursor` is then the next `after`.
    """
    after = max(after, last_event_id)
    if "application/json" in accept and "text/event-stream" not in accept:
        run, batch = await runs.events(app, caller.workspace, run_id, after, _PAGE)
        more = str(batch[-1].id) if batch and batch[-1].id < run.events else None
        return Listing(items=list(map(_view, batch)), next_cursor=more)
    await runs.get(app, caller.workspace, run_id)

    async def stream() -> AsyncIterator[str]:
        with suppress(Unavailable, Unauthorized):  # The reader comes back with its last id.
            async for batch in runs.follow(app, caller, run_id, after):
                yield "".join(f"id: {e.id}\ndata: {_view(e).model_dump_json()}\n\n" for e in batch) or ":\n\n"

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(stream(), media_type="text/event-stream", headers=headers)


@router.websocket("/runs/{run_id}/events")
async def follow_events(socket: WebSocket, run_id: UUID, caller: Viewer, app: App, after: _After = 0) -> None:
    await runs.get(app, caller.workspace, run_id)
    await socket.accept()
    gone = asyncio.create_task(_until_closed(socket))
    code = _TRY_AGAIN_LATER
    with suppress(Unavailable, Unauthorized, WebSocketDisconnect):
        async with aclosing(runs.follow(app, caller, run_id, after)) as batches:
            async for batch in batches:
                if gone.done():
                    return
                for event in batch:
                    await socket.send_text(_view(event).model_dump_json())
        code = _TRY_AGAIN_LATER if app.notices.closing else 1000
    if not gone.done():
        gone.cancel()
        with suppress(RuntimeError, WebSocketDisconnect):
            await socket.close(code)


async def _until_closed(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
