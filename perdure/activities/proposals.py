"""A `decision` signal sent straight to Temporal, as from its UI. It takes the same path as one from the API."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from sqlmodel import select

from perdure.errors import Invalid, PerdureError, Unavailable
from perdure.graph.values import flaw
from perdure.services import approvals
from perdure.services.access import TEMPORAL_USER, Caller
from perdure.services.platform import Platform
from perdure.store.tables import Approval
from perdure.workflows.messages import Proposal

_FORM = 'Send {"approve": true or false, "approval": its id or its step}, and "data" or "comment" if wanted.'


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    approve: bool
    approval: str | None = None
    node: str | None = None
    data: Any = None
    comment: str = ""


async def propose(platform: Platform, proposal: Proposal) -> None:
    """A signal has no reply, so a refusal is written to the run's events."""
    run = proposal.run
    try:
        await _decide(platform, proposal)
    except Unavailable:
        raise
    except PerdureError as refusal:
        async with platform.journal(run.workspace, run.id) as journal:
            journal.log("decision.refused", message=refusal.message)


async def _decide(platform: Platform, proposal: Proposal) -> None:
    try:
        body = _Body.model_validate(None if flaw(proposal.body) else proposal.body)
    except ValidationError:
        raise Invalid(f"The signal is not a decision. {_FORM}") from None
    query = select(Approval.id, Approval.node, Approval.step).where(Approval.run_id == proposal.run.id)
    async with platform.database.transaction() as session:
        rows = (await session.exec(query)).all()
    # Decided ones count too: or a signal that is sent or delivered twice would fall on the next approval, unseen.
    meant = [id for id, node, step in rows if body.approval in (None, str(id), step) and body.node in (None, node)]
    if len(meant) != 1:
        raise Invalid(f"The signal fits {len(meant)} approvals. {_FORM}")
    decision = approvals.Decision(body.approve, body.data, body.comment)
    await approvals.decide(platform, Caller(proposal.run.workspace, TEMPORAL_USER, "approver"), meant[0], decision)
