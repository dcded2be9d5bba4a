"""Changes to a run's record that both the API and the activities make. Each runs inside the run's journal."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from datetime import datetime
from uuid import UUID

from sqlmodel import col, select, update

from perdure.engine.state import Note, Reason
from perdure.graph.values import Json
from perdure.services import outbox
from perdure.store import ledger
from perdure.store.database import Session
from perdure.store.journal import Journal
from perdure.store.tables import Approval, Run, Step, now
from perdure.workflows import messages

GATE = ":approval"
"""Ends the id of the step that asks for the approval of another's inputs."""
MAX_WARNINGS = 200


def redo_key(place: str, step: str) -> str:
    """What a step that a retry has chosen is known by, even if its item moves."""
    return f"{place}.{step.rpartition('.')[2]}"


def wait(journal: Journal, step: Step, reason: Reason, until: datetime | None = None, **data: Json) -> None:
    if step.reason != reason:
        step.since = now()
        journal.log("step.waiting", step.id, step.node, reason=reason.value, **data)
    step.status = reason.value if reason is Reason.OUTCOME_UNKNOWN else "waiting"
    step.reason, step.until = reason.value, until


def stir(step: Step) -> None:
    """Its wait is over, although no worker may have it yet."""
    step.status, step.reason, step.since, step.until = "running", None, None, None


def finish(journal: Journal, step: Step, status: str, **data: Json) -> None:
    stir(step)
    step.maybe_done |= step.begun
    step.status, step.claim, step.finished_at = status, None, now()
    journal.log(f"step.{status}", step.id, step.node, **data)


def abandon(journal: Journal, step: Step) -> None:
    """Ends a step that the run no longer waits for, without hiding that it may have had its effect."""
    step.maybe_done |= step.begun or step.claim is not None
    if step.maybe_done and step.effect == "once":
        finish(journal, step, Reason.OUTCOME_UNKNOWN.value)
        warn(journal, Note("outcome-unknown", f"Step {step.id} may or may not have had its effect.", step.node))
    else:
        finish(journal, step, "cancelled")


def warn(journal: Journal, note: Note) -> None:
    warnings = journal.run.warnings
    if asdict(note) not in warnings and len(warnings) < MAX_WARNINGS:
        journal.run.warnings = [*warnings, asdict(note)]


async def doubtful_undos(session: Session, run: UUID) -> Sequence[Step]:
    """The undos of an ended run that did not finish, yet may have had their effect."""
    started = col(Step.maybe_done) | col(Step.progress).is_not(None)
    query = select(Step).where(Step.run_id == run, col(Step.id).endswith(":undo"), Step.status != "completed", started)
    return (await session.exec(query)).all()


async def wake_spenders(journal: Journal) -> None:
    """Lets the steps that wait for budget or credit try again."""
    for step in await journal.open_steps():
        if step.reason in (Reason.BUDGET, Reason.CREDITS):
            stir(step)
    journal.command("wake")


async def withdraw_approvals(journal: Journal, step: str | None = None) -> None:
    pending = update(Approval).where(col(Approval.run_id) == journal.run.id, col(Approval.status) == "pending")
    pending = pending if step is None else pending.where(col(Approval.step) == step)
    withdrawn = pending.values(status="withdrawn", decided_at=now())
    for approval, its_step, node in await journal.session.exec(
        withdrawn.returning(col(Approval.id), col(Approval.step), col(Approval.node))
    ):
        journal.log("approval.withdrawn", its_step, node, approval=str(approval))


async def begin_cancel(journal: Journal, by: str) -> None:
    """From this commit on, no step begins and no approval can be decided, here or in the runs that this one started."""
    journal.run.status = "cancelled"
    journal.log("run.cancelling", by=by)
    await withdraw_approvals(journal)
    await stop_children(journal)
    journal.post(outbox.CANCEL)


async def stop_children(journal: Journal, step: str | None = None) -> None:
    """Only a person's cancel cuts off what they are doing. Otherwise they end as if they had failed."""
    async for child in _children(journal, step):
        if journal.run.status == "cancelled":
            await begin_cancel(child, journal.run.started_by)
        else:
            child.run.paused = False
            child.command("stop")
            message = (
                f"Run {child.run.id}, which it had started, is stopped midway. See there what was done and undone."
            )
            warn(journal, Note("run-stopped", message))


async def set_paused(journal: Journal, paused: bool, by: str) -> None:
    if journal.run.paused != paused:
        journal.run.paused = paused
        journal.log("run.paused" if paused else "run.resumed", by=by)
        journal.command("pause" if paused else "resume")
    async for child in _children(journal):
        await set_paused(child, paused, by)


async def _children(journal: Journal, step: str | None = None) -> AsyncIterator[Journal]:
    """The live runs that this one has started. Their locks are taken after its own, and before the account's."""
    if (run := journal.run).family:
        live = (col(Run.finished_at).is_(None), Run.status != "cancelled", step is None or Run.parent_step == step)
        query = select(Run).where(Run.family == run.family, Run.parent == run.id, *live).order_by(col(Run.id))
        for child in (await journal.session.exec(query.with_for_update(key_share=True))).all():
            yield (its := Journal(journal.session, child, journal.values))
            await its.flush()
            journal.posted |= its.posted


async def close(journal: Journal, status: str, errors: list[Note], *, tidy: bool = True) -> None:
    """Ends a run's record. `tidy` may be false only if no step can be open."""
    run = journal.run
    if tidy:
        await withdraw_approvals(journal)
        for step in await journal.open_steps():
            abandon(journal, step)
    await stop_children(journal)
    await ledger.settle_orphans(journal.session, run)
    if run.status != "cancelled":
        run.status = status
    run.errors = [asdict(error) for error in errors]
    run.parked, run.paused, run.finished_at = False, False, now()
    journal.log(f"run.{run.status}")
    if run.parent:  # Without a number, since that would need the parent's lock. A wake is harmless to repeat.
        journal.post(messages.COMMAND, {"seq": 0, "kind": "wake", "step": run.parent_step}, run.parent)
