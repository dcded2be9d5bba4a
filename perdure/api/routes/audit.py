from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from perdure.api.common import App, Listing, Owner, Pages
from perdure.services import audit

router = APIRouter(tags=["members"])


class AuditView(BaseModel):
    id: int
    at: datetime
    actor: str = Field(description="Empty if it was Perdure itself, or nobody known.")
    action: str
    subject: str
    details: dict[str, Any]
    key: UUID | None = Field(description="The id of the key or session that they used.")
    address: str | None


@router.get("/audit")
async def read_audit_log(
    caller: Owner,
    app: App,
    paging: Pages,
    action: Annotated[
        str | None, Query(description="Such as `credential.used`, or `credential` for all those.")
    ] = None,
    actor: str | None = None,
    subject: str | None = None,
) -> Listing[AuditView]:
    """List sign-ins, decisions, uses of credentials and changes, newest first."""
    page = await audit.listing(app.database, caller.workspace, action, actor, subject, paging)
    return Listing(items=[AuditView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)
