from datetime import datetime
from typing import Annotated, Any, Self
from uuid import UUID

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field, model_validator

from perdure.api.common import App, Body, Listing, Pages, Runner, Viewer
from perdure.blocks.storage import KeyScope, Recalled, Tags
from perdure.graph.explain import mistake
from perdure.graph.model import Name
from perdure.services.storage import kept, memories
from perdure.services.storage.scopes import Choice

router = APIRouter(tags=["memory"])


class Placed(BaseModel):
    scope: str
    holder: str = Field(description="The user's name, the graph's name or the run's id.")


class MemoryView(Recalled, Placed):
    model: str | None


class ValueView(Placed):
    key: str
    value: Any
    expires_at: datetime | None
    updated_at: datetime


class Clearing(Body):
    scope: KeyScope | None = None
    graph: Name | None = None
    run: UUID | None = Field(default=None, strict=False)
    all: bool = False

    def choice(self) -> Choice:
        return Choice(self.scope, self.graph, self.run)


class ClearingKeys(Clearing):
    key: str | None = None

    @model_validator(mode="after")
    def _says_what(self) -> Self:
        if self.all == (self.key is not None):
            raise mistake('Give exactly one of "key" and "all".')
        return self


class Forgetting(Clearing):
    tags: Tags = []

    @model_validator(mode="after")
    def _says_what(self) -> Self:
        if self.all == bool(self.tags):
            raise mistake('Give exactly one of "tags" and "all".')
        return self


class Cleared(BaseModel):
    count: int


async def _choice(scope: KeyScope | None = None, graph: str | None = None, run: UUID | None = None) -> Choice:
    return Choice(scope, graph, run)


_Choice = Annotated[Choice, Depends(_choice)]


@router.get("/memories")
async def list_memories(
    caller: Viewer, app: App, choice: _Choice, paging: Pages, tag: Annotated[list[str] | None, Query()] = None
) -> Listing[MemoryView]:
    """List memories, newest first. Of the scope `user`, only the caller's own."""
    page = await memories.listing(app, caller, choice, tag or [], paging)
    items = [MemoryView(**dict(memories.view(m)), scope=m.scope, holder=m.holder, model=m.model) for m in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.delete("/memories/{memory_id}", status_code=204)
async def forget_memory(memory_id: UUID, caller: Runner, app: App) -> None:
    await memories.forget(app, caller, Choice(), [], memory_id)


@router.post("/memories/forget")
async def forget_memories(body: Forgetting, caller: Runner, app: App) -> Cleared:
    """Forget the memories of a scope that have these tags, or all of them."""
    return Cleared(count=await memories.forget(app, caller, body.choice(), body.tags))


@router.get("/store")
async def list_values(caller: Viewer, app: App, choice: _Choice, paging: Pages) -> Listing[ValueView]:
    """List keys and their values. Of the scope `user`, only the caller's own."""
    page = await kept.listing(app, caller, choice, paging)
    return Listing(items=[ValueView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.post("/store/clear")
async def clear_values(body: ClearingKeys, caller: Runner, app: App) -> Cleared:
    """Delete one key of a scope, or all of them."""
    return Cleared(count=await kept.clear(app, caller, body.choice(), body.key))
