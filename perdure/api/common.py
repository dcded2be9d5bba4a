"""What the routes share: who calls, how lists are paged, and how bodies are checked."""

from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Header, Query
from fastapi.requests import HTTPConnection
from pydantic import BaseModel, ConfigDict, model_validator

from perdure.graph.explain import mistake
from perdure.graph.values import flaw
from perdure.services.access import Caller, Role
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


def _caller_with(role: Role) -> Callable[..., Any]:
    async def caller(connection: HTTPConnection) -> Caller:
        found: Caller = connection.state.caller
        found.require(role)
        return found

    return caller


async def _paging(limit: Annotated[int, Query(ge=1, le=1000)] = 1000, cursor: str | None = None) -> Paging:
    return Paging(limit, cursor)


App = Annotated[Platform, Depends(_platform)]
Viewer = Annotated[Caller, Depends(_caller_with("viewer"))]
Approver = Annotated[Caller, Depends(_caller_with("approver"))]
Editor = Annotated[Caller, Depends(_caller_with("editor"))]
Owner = Annotated[Caller, Depends(_caller_with("owner"))]
Pages = Annotated[Paging, Depends(_paging)]
IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
