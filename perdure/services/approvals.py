"""Approvals. The row is the arbiter: under its run's lock, exactly one of approve, reject, expiry and withdrawal
ends it, and the workflow only ever reads the result."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from sqlalchemy import literal
from sqlmodel import col, select

from perdure.blocks.failures import BlockError
from perdure.blocks.runner import check_inputs
from perdure.engine.state import Note
from perdure.errors import Conflict, Forbidden, Invalid, NotFound, PerdureError, Problem
from perdure.graph import model
from perdure.graph.durations import seconds
from perdure.graph.edits import misfits
from perdure.graph.explain import listed
from perdure.graph.values import Json, digest
from perdure.services import audit, records, runs
from perdure.services.access import Caller
from perdure.services.people import members
from perdure.services.platform import Platform
from perdure.store.journal import Journal
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Approval, Step, now
from perdure.store.values import decode, encode
from perdure.workflows import messages


@dataclass(frozen=True)
class Decision:
    approve: bool
    data: Json = None
    """The data as the person wants it; None to leave it as it is."""
    comment: str = ""
    seen: str | None = None
    """The digest of the data that the person was shown."""
    rest: bool = False


def request(
    journal: Journal, step: Step, graph: str, terms: model.Approval, data: Json, guards: str | None
) -> Approval:
    """Opens a step's approval. Standing approvals of its node count at once."""
    stored, moment = encode(journal.values.parcel(data)), now()
    approval = Approval(
        workspace_id=step.workspace_id,
        run_id=step.run_id,
        step=step.id,
        graph=graph,
        node=step.node,
        guards=guards,
        terms=terms.model_dump(),
        original=stored,
        data=stored,
        digest=digest(data),
        expires_at=moment + timedelta(seconds=seconds(terms.timeout)) if terms.timeout else None,
        remind_at=moment + timedelta(seconds=seconds(terms.remind)) if terms.remind else None,
    )
    journal.session.add(approval)
    journal.log("approval.requested", step.id, step.node, approval=str(approval.id), title=terms.title)
    for name in journal.run.standing_approvals.get(_node_key(approval), ()):
        _stand(journal, approval, audit.on_behalf(approval.workspace_id, name))
    return approval


async def warn_if_undecidable(journal: Journal, approval: Approval) -> None:
    """It waits all the same, since the missing users can still be added."""
    if approval.terms["approvers"] or approval.terms["required"] > 1:
        found = await members.listing(journal.session, approval.workspace_id)
        able = [name for name, member in found if member.role != "viewer" and _may_decide(approval, name)]
        if len(able) < approval.terms["required"]:
            message = f"Too few users can decide the approval ({listed(able)}). Add one with `perdure member add NAME`."
            records.warn(journal, Note("too-few-approvers", message, approval.node))


def tend(journal: Journal, approval: Approval) -> None:
    """Applies the passing of time to a pending approval."""
    if approval.status != "pending":
        return
    if approval.expires_at and approval.expires_at <= now():
        _close(journal, approval, "expired", None)
    elif approval.remind_at and approval.remind_at <= now():
        approval.remind_at = now() + timedelta(seconds=max(seconds(approval.terms["remind"]), 1))
        journal.log("approval.reminder", approval.step, approval.node, approval=str(approval.id))


def comment_of(approval: Approval) -> str:
    return "\n".join(vote["comment"] for vote in approval.votes if vote["comment"])


async def get(platform: Platform, workspace: UUID, approval_id: UUID) -> Approval:
    async with platform.database.transaction() as session:
        approval = await session.get(Approval, approval_id)
    if approval is None or approval.workspace_id != workspace:
        raise NotFound("approval", approval_id)
    return approval


async def listing(
    platform: Platform, workspace: UUID, run: UUID | None, status: str | None, paging: Paging
) -> Page[Approval]:
    query = select(Approval).where(Approval.workspace_id == workspace)
    if run:
        query = query.where(col(Approval.run_id).in_(runs.started_by(run).union(select(literal(run)))))
    query = query.where(Approval.status == status) if status else query
    async with platform.database.transaction() as session:
        return await page(session, query, paging, Approval.created_at, Approval.id)


async def decide(platform: Platform, caller: Caller, approval_id: UUID, decision: Decision) -> Approval:
    """Saying again what was decided changes nothing and succeeds. Anything else, once it is decided, is a Conflict."""
    run = (await get(platform, caller.workspace, approval_id)).run_id
    refusal: PerdureError | None = None
    async with platform.journal(caller.workspace, run) as journal:
        approval = await journal.session.get_one(Approval, approval_id)
        if not _may_decide(approval, caller.name):
            raise Forbidden(
                f'Only {listed(approval.terms["approvers"], "or")} may decide this, and you are "{caller.name}".'
            )
        if approval.status == "pending":
            tend(journal, approval)
            if approval.status == "pending":
                await _cast(platform, journal, approval, caller, decision)
            else:
                refusal = _too_late(approval)  # Raised once the expiry is committed.
            await _announce(journal, approval)
        elif not _repeats(approval, decision):
            raise _too_late(approval)
        if decision.rest and decision.approve and refusal is None:
            await _approve_rest(journal, approval, caller)
    if refusal:
        raise refusal
    return approval


def _may_decide(approval: Approval, name: str) -> bool:
    return not approval.terms["approvers"] or name in approval.terms["approvers"]


def _repeats(approval: Approval, decision: Decision) -> bool:
    if not decision.approve:
        return approval.status == "rejected"
    if decision.data is not None:
        return approval.status == "approved" and digest(decision.data) == approval.digest
    return approval.status == "approved" and (
        decision.seen == approval.digest if decision.seen else not approval.edited
    )


def _too_late(approval: Approval) -> Conflict:
    when = f"{approval.decided_at:%Y-%m-%d %H:%M:%S} UTC"
    if approval.status == "withdrawn":
        return Conflict(
            f"The approval was withdrawn at {when}, because its run was cancelled or failed.", code="withdrawn"
        )
    if approval.status == "expired":
        return Conflict(f"The approval expired at {approval.expires_at:%Y-%m-%d %H:%M:%S} UTC.", code="expired")
    edited = ", with edited data," if approval.edited else ""
    return Conflict(
        f"It was already {approval.status}{edited} by {approval.decided_by} at {when}.", code="already-decided"
    )


async def _cast(platform: Platform, journal: Journal, approval: Approval, by: Caller, decision: Decision) -> None:
    if decision.approve:
        wanted = digest(decision.data) if decision.data is not None else decision.seen
        if wanted != approval.digest and decision.seen != approval.digest and (approval.edited or decision.seen):
            message = "The data is not what you were shown. Read it again, and send its digest with your decision."
            raise Conflict(message, code="data-changed")
        if decision.data is not None and wanted != approval.digest:
            await _edit(platform, journal, approval, decision.data)
    _vote(journal, approval, by, decision.approve, decision.comment)


async def _edit(platform: Platform, journal: Journal, approval: Approval, data: Json) -> None:
    if not approval.terms["editable"]:
        raise Invalid(
            "The data of this approval cannot be edited. Approve it as it is, or reject it.", code="not-editable"
        )
    problems = list(misfits(await journal.values.value(decode(approval.original)), data))
    if not problems and approval.guards in platform.registry.blocks:
        try:
            check_inputs(platform.registry.blocks[approval.guards], data)
        except BlockError as error:
            problems.append(
                Problem("invalid-value", "data", error.message, f"Give inputs that {approval.guards} takes.")
            )
    if problems:
        raise Invalid(f"The edited data does not fit: {problems[0].message}", problems=problems[:20])
    approval.data, approval.digest, approval.edited = encode(journal.values.parcel(data)), digest(data), True


def _vote(journal: Journal, approval: Approval, by: Caller, approve: bool, comment: str) -> None:
    """A vote counts only for the data that it was cast on, so an edit starts the count again."""
    name = by.name
    counted = [vote["by"] for vote in approval.votes if vote["digest"] == approval.digest]
    if approve and name in counted:
        return
    vote = {"by": name, "at": now().isoformat(), "approve": approve, "comment": comment, "digest": approval.digest}
    approval.votes = [*approval.votes, vote]
    # Large data is only named here; the approval itself has it.
    shown = {"original_data": decode(approval.original).value, "data": decode(approval.data).value}
    audit.record(
        journal.session,
        by,
        "approval.approved" if approve else "approval.rejected",
        approval.id,
        run=approval.run_id,
        node=approval.node,
        digest=approval.digest,
        comment=comment or None,
        **(shown if approval.edited else {}),
    )
    if not approve:
        _close(journal, approval, "rejected", name)
    elif len(counted) + 1 >= approval.terms["required"]:
        _close(journal, approval, "approved", name)
    else:
        journal.log("approval.voted", approval.step, approval.node, approval=str(approval.id), by=name)


def _close(journal: Journal, approval: Approval, status: str, name: str | None) -> None:
    approval.status, approval.decided_by, approval.decided_at = status, name, now()
    details = {"by": name, "edited": approval.edited} if name else {}
    journal.log(f"approval.{status}", approval.step, approval.node, approval=str(approval.id), **details)


async def _announce(journal: Journal, approval: Approval) -> None:
    if approval.status != "pending" and (step := await journal.step(approval.step)):
        records.stir(step)
        journal.command(
            "wake",
            messages.DECISION,
            step=approval.step.removesuffix(records.GATE),
            approval=str(approval.id),
            status=approval.status,
            by=approval.decided_by,
        )


def _node_key(approval: Approval) -> str:
    return f"{approval.graph}|{approval.node}|{approval.guards or ''}"


def _stand(journal: Journal, approval: Approval, by: Caller) -> None:
    if approval.status == "pending" and not approval.edited and _may_decide(approval, by.name):
        _vote(journal, approval, by, True, "")


async def _approve_rest(journal: Journal, first: Approval, by: Caller) -> None:
    """One person's approval of the node's other steps in this run: those that wait now, and those to come."""
    run, key, name = journal.run, _node_key(first), by.name
    if name not in run.standing_approvals.get(key, ()):
        run.standing_approvals = {**run.standing_approvals, key: [*run.standing_approvals.get(key, ()), name]}
        journal.log("approval.standing", first.step, first.node, by=name)
        audit.record(journal.session, by, "approval.standing", first.id, run=run.id, node=first.node)
    query = select(Approval).where(Approval.run_id == run.id, Approval.node == first.node, Approval.status == "pending")
    for other in (await journal.session.exec(query.order_by(col(Approval.created_at)))).all():
        if _node_key(other) == key:
            tend(journal, other)
            _stand(journal, other, by)
            await _announce(journal, other)
