from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.api.common import App, Approver, Body, Listing, Pages, Viewer
from perdure.services import approvals
from perdure.services.platform import Platform
from perdure.store.tables import Approval
from perdure.store.values import decode

router = APIRouter(tags=["approvals"])

Status = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


class Vote(BaseModel):
    by: str
    at: datetime
    approve: bool
    comment: str
    digest: str = Field(description="Of the data that it was cast on.")


class ApprovalView(BaseModel):
    id: UUID
    run: UUID
    step: str
    node: str
    title: str
    data: Any = Field(description="With any edits.")
    original_data: Any = Field(description="As the run gave it.")
    digest: str = Field(description="Of `data`.")
    editable: bool
    approvers: list[str]
    required: int
    status: Status
    votes: list[Vote]
    comment: str
    decided_by: str | None
    decided_at: datetime | None
    expires_at: datetime | None
    created_at: datetime


class Decision(Body):
    approve: bool
    data: Any = Field(default=None, description="The whole data, edited. Only for an editable approval.")
    comment: str | None = Field(default=None, max_length=10_000)
    digest: str | None = Field(default=None, description="Of the data shown. Needed once someone else has edited it.")
    rest: bool = Field(default=False, description="Also approve the rest of this node's steps in this run.")


async def _view(app: Platform, approval: Approval) -> ApprovalView:
    values = app.values(approval.workspace_id, approval.run_id)
    return ApprovalView.model_validate(
        approval.model_dump()
        | approval.terms
        | {
            "run": approval.run_id,
            "data": await values.value(decode(approval.data)),
            "original_data": await values.value(decode(approval.original)),
            "comment": approvals.comment_of(approval),
        }
    )


@router.get("/approvals")
async def list_approvals(
    caller: Viewer, app: App, paging: Pages, run: UUID | None = None, status: Status | None = None
) -> Listing[ApprovalView]:
    """List approvals, oldest first, those of sub-graphs included."""
    page = await approvals.listing(app, caller.workspace, run, status, paging)
    return Listing(items=[await _view(app, approval) for approval in page.items], next_cursor=page.next_cursor)


@router.get("/approvals/{approval_id}")
async def read_approval(approval_id: UUID, caller: Viewer, app: App) -> ApprovalView:
    return await _view(app, await approvals.get(app, caller.workspace, approval_id))


@router.post("/approvals/{approval_id}/decision")
async def decide(approval_id: UUID, body: Decision, caller: Approver, app: App) -> ApprovalView:
    """Approve or reject. The same decision again succeeds and changes nothing; another one gets 409."""
    decision = approvals.Decision(body.approve, body.data, body.comment or "", body.digest, body.rest)
    return await _view(app, await approvals.decide(app, caller, approval_id, decision))
