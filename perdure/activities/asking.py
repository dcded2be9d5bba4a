"""Puts a step's question to a person, and reads the answer. `human.approve` and a node's `approval` both come here."""

from sqlmodel import select

from perdure.activities import rehearsal
from perdure.activities.frame import Frame
from perdure.blocks.failures import BlockError
from perdure.blocks.runner import Attempt, Yields
from perdure.blocks.waits import AskPerson
from perdure.engine import jobs
from perdure.engine.state import Reason
from perdure.graph import model
from perdure.graph.values import Json
from perdure.services import approvals, records
from perdure.store.journal import Journal
from perdure.store.tables import Approval, Step
from perdure.store.values import decode


async def ask(journal: Journal, row: Step, frame: Frame, attempt: Attempt) -> Yields | jobs.Waiting:
    """The step's yields once the question is answered. A guarded step's approved inputs come as the first."""
    if frame.job.gate:
        terms = model.Approval.model_validate(
            {"title": f"Run {frame.job.part or row.node} ({frame.node.block})?"} | (frame.node.approval or {})
        )
        answer = await _answer(journal, row, frame, AskPerson(terms, frame.inputs))
        if isinstance(answer, jobs.Waiting):
            return answer
        if answer["status"] != "approved":
            fate = f"{answer['by']} rejected the step" if answer["by"] else "Nobody approved the step in time"
            raise BlockError(fate + (f": {answer['comment']}" if answer["comment"] else "."), code=answer["status"])
        return [("approved", answer["data"])]
    if frame.run.dry and (sample := rehearsal.pinned(frame)) is not None:
        return sample
    attempt.ctx.resumed = False
    try:
        return await attempt.run(frame.node.timeout)
    except AskPerson as question:
        answer = await _answer(journal, row, frame, question)
    if isinstance(answer, jobs.Waiting):
        return answer
    attempt.ctx.resumed, attempt.ctx.memo = True, answer
    return await attempt.run(frame.node.timeout)


async def _answer(journal: Journal, row: Step, frame: Frame, question: AskPerson) -> dict[str, Json] | jobs.Waiting:
    if frame.run.dry or (question.review and not frame.graph.wait_for_review):
        journal.log("approval.waived", row.id, row.node)
        return {"status": "approved", "data": question.data, "comment": "", "by": None}
    query = select(Approval).where(Approval.run_id == row.run_id, Approval.step == row.id)
    if (approval := (await journal.session.exec(query)).first()) is None:
        guards = frame.node.block if frame.job.gate else None
        with frame.sized():
            approval = approvals.request(journal, row, frame.job.graph, question.terms, question.data, guards)
        await approvals.warn_if_undecidable(journal, approval)
    approvals.tend(journal, approval)
    if approval.status == "pending":
        records.wait(journal, row, Reason.APPROVAL, approval.expires_at, approval=str(approval.id))
        moments = [moment.timestamp() for moment in (approval.expires_at, approval.remind_at) if moment]
        return jobs.Waiting(Reason.APPROVAL, min(moments, default=None))
    if approval.status == "withdrawn":
        raise BlockError("The approval was withdrawn.", code="withdrawn")
    data = await journal.values.value(decode(approval.data))
    return {
        "status": approval.status,
        "data": data,
        "comment": approvals.comment_of(approval),
        "by": approval.decided_by,
    }
