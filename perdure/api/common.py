"""What the routes share: who calls, how lists are paged, and how bodies are checked."""

from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Header, Query, Request
from fastapi.requests import HTTPConnection
from pydantic import BaseModel, ConfigDict, model_validator

from perdure.api import gate
from perdure.graph.explain import mistake
from perdure.graph.values import flaw
from perdure.services.access import Caller, Scope
from perdure.services.money import credits
from perdure.services.platform import Platform
from perdure.store.pages import Paging

MAX_NUMBER = 2**31 - 1

_Item = TypeVar("_Item")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _can_travel(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise mistake("The body is not a JSON object.", "Send one, with Content-Type: application/json.")
        if reason := flaw(data):
            raise mistake(f"The body {reason}.", "Correct the value.")
        return data


class Listing(BaseModel, Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None = None


async def _platform(connection: HTTPConnection) -> Platform:
    platform: Platform = connection.app.state.platform
    return platform


def _caller_with(scope: Scope | None) -> Callable[..., Any]:
    async def caller(connection: HTTPConnection) -> Caller:
        found: Caller = connection.state.caller
        if scope:
            found.require(scope)
        return found

    return caller


async def _public_url(connection: HTTPConnection) -> str:
    return gate.public_url(connection.app.state.platform, connection)


async def body_within(request: Request, most: int) -> bytes:
    """The body, cut off soon after `most` bytes, which is enough for it to be refused."""
    content = bytearray()
    async for part in request.stream():
        if len(content) <= most:
            content += part
    return bytes(content)


async def _paging(limit: Annotated[int, Query(ge=1, le=1000)] = 1000, cursor: str | None = None) -> Paging:
    return Paging(limit, cursor)


App = Annotated[Platform, Depends(_platform)]
PublicUrl = Annotated[str, Depends(_public_url)]
Anyone = Annotated[Caller, Depends(_caller_with(None))]
Viewer = Annotated[Caller, Depends(_caller_with("read"))]
Approver = Annotated[Caller, Depends(_caller_with("approve"))]
Runner = Annotated[Caller, Depends(_caller_with("run"))]
Author = Annotated[Caller, Depends(_caller_with("graphs"))]
CredentialKeeper = Annotated[Caller, Depends(_caller_with("credentials"))]
KeyMaker = Annotated[Caller, Depends(_caller_with("keys"))]
Treasurer = Annotated[Caller, Depends(_caller_with("credits"))]
Owner = Annotated[Caller, Depends(_caller_with("members"))]
Operator = Annotated[Caller, Depends(_caller_with("admin"))]

_Whose = Annotated[str | None, Query(description="For operators: another workspace, by name.")]


async def _books_to_read(caller: Viewer, app: App, workspace: _Whose = None) -> Caller:
    return await credits.books(app.database, caller, workspace, changing=False)


async def _books_to_change(caller: Treasurer, app: App, workspace: _Whose = None) -> Caller:
    return await credits.books(app.database, caller, workspace, changing=True)


BookReader = Annotated[Caller, Depends(_books_to_read)]
BookKeeper = Annotated[Caller, Depends(_books_to_change)]
Pages = Annotated[Paging, Depends(_paging)]
IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
