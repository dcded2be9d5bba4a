"""What a person can do to a run in progress. Each is committed first, and reaches the workflow through the outbox."""

from typing import Literal
from uuid import UUID

from pydantic_core import to_json
from sqlalchemy import String, cast
from sqlmodel import col, select

from perdure.blocks.failures import BlockError
from perdure.blocks.runner import check_output
from perdure.engine.parcels import Parcel
from perdure.engine.state import Reason
from perdure.errors import Conflict, Invalid, NotFound
from perdure.graph.values import Json
from perdure.services import audit, outbox, records, runs
from perdure.services.access import Caller
from perdure.services.platform import Platform
from perdure.store import ledger
from perdure.store.journal import Journal
from perdure.store.tables import Event, Run, Step, now
from perdure.store.values import encode
from perdure.workflows.payloads import adapter

SIGNAL_BYTES = 500
"""A larger payload travels by reference, since signals pile up in a history even while no worker runs."""


def check_live(run: Run) -> None:
    if run.finished_at or run.status == "cancelled":
        raise Conflict(f"The run has ended: it is {run.status}.", code="run-ended")


async def cancel(platform: Platform, caller: Caller, run_id: UUID, *, force: bool = False) -> Run:
    """`force` does not wait for a worker."""
    async with platform.journal(caller.workspace, run_id) as journal:
        run = journal.run
        if run.status != "cancelled":
            check_live(run)
            audit.record(journal.session, caller, "run.cancelled", run.id)
            await records.begin_cancel(journal, caller.name)
        if force and run.finished_at is None:
            await records.close(journal, "cancelled", [])
            journal.post(outbox.TERMINATE)
    return run


async def set_paused(platform: Platform, caller: Caller, run_id: UUID, paused: bool) -> Run:
    async with platform.journal(caller.workspace, run_id) as journal:
        check_live(run := journal.run)
        if run.paused != paused:
            audit.record(journal.session, caller, "run.paused" if paused else "run.resumed", run.id)
        await records.set_paused(journal, paused, caller.name)
    return run


async def was_sent(journal: Journal, event: str, key: str | None) -> bool:
    if key is None:
        return False
    events = select(Event.data).where(Event.run_id == journal.run.id, Event.type == event)
    same = cast(Event.data, String).contains(to_json(key).decode(), autoescape=True)  # JSON operators refuse NUL.
    return any(data["key"] == key for data in await journal.session.exec(events.where(same)))


async def send_signal(
    platform: Platform, caller: Caller, run_id: UUID, name: str, payload: Json, key: str | None
) -> Run:
    """The same `key` again sends nothing."""
    async with platform.journal(caller.workspace, run_id) as journal:
        if await was_sent(journal, "run.signalled", key):
            return journal.run
        check_live(journal.run)
        parcel = journal.values.parcel(payload, SIGNAL_BYTES)
        journal.log("run.signalled", signal=name, by=caller.name, key=key)
        journal.command("signal", name=name, payload=adapter(Parcel).dump_python(parcel, exclude_defaults=True))
    return journal.run


async def set_budget(platform: Platform, caller: Caller, run_id: UUID, credits: float | None) -> Run:
    """For a run that only shares another's budget, it is that budget that is set."""
    if (asked := await runs.get(platform, caller.workspace, run_id)).family and asked.budget is None:
        run_id = asked.family
    async with platform.journal(caller.workspace, run_id) as journal:
        check_live(run := journal.run)
        budget = None if credits is None else ledger.micros(credits)
        used = run.cost + run.held
        if run.family == run.id:
            await ledger.account(journal.session, run.workspace_id, lock=True)
            used = sum((await ledger.family_sums(journal.session, run))[1:])
        if budget is not None and budget < used:
            raise Conflict(f"The run has spent or holds {used / ledger.MICROS:g} credits. Give more.")
        run.budget = budget
        journal.log("run.budget", budget=credits, by=caller.name)
        audit.record(journal.session, caller, "run.budget-set", run.id, budget="none" if credits is None else credits)
        await records.wake_spenders(journal)
        live = select(Run.id).where(Run.family == run.id, Run.id != run.id, col(Run.finished_at).is_(None))
        others = (await journal.session.exec(live)).all() if run.family else ()
    for other in others:
        async with platform.journal(caller.workspace, other) as journal:
            await records.wake_spenders(journal)
    return run


async def resolve(
    platform: Platform,
    caller: Caller,
    run_id: UUID,
    step_id: str,
    action: Literal["retry", "done", "fail"],
    outputs: dict[str, Json],
    key: str | None,
) -> Run:
    """Says what became of a step of unknown outcome. The same `key` again does nothing, even if it is unknown anew."""
    if outputs and action != "done":
        raise Invalid('"outputs" goes only with the action "done".')
    async with platform.journal(caller.workspace, run_id) as journal:
        if (step := await journal.step(step_id)) is None:
            raise NotFound("step", step_id)
        resolution = {"action": action, "by": caller.name, "at": now().isoformat(), "key": key}
        if key and step.resolution and (step.resolution["key"], step.resolution["action"]) == (key, action):
            return journal.run
        if (
            journal.run.finished_at
            and action != "retry"
            and step in await records.doubtful_undos(journal.session, run_id)
        ):
            step.resolution, step.status = resolution, "completed" if action == "done" else "failed"
            step.maybe_done, step.progress = False, None
            _log_resolution(journal, caller, step, action)
            return journal.run
        if step.reason != Reason.OUTCOME_UNKNOWN:
            if step.resolution and step.resolution["action"] == action:
                return journal.run
            if earlier := step.resolution:
                raise Conflict(f"{earlier['by']} already chose {earlier['action']} for this step at {earlier['at']}.")
            check_live(journal.run)
            raise Conflict(f"Step {step_id} is {step.status}; only a step of unknown outcome can be resolved.")
        check_live(journal.run)
        yields = _yields(platform, step.block, outputs)
        step.resolution = resolution | {"yields": encode(journal.values.parcel(yields))}
        step.maybe_done, step.begun = action == "done", step.begun and action != "fail"
        records.stir(step)
        _log_resolution(journal, caller, step, action)
        journal.command("wake", step=step.id)
    return journal.run


def _log_resolution(journal: Journal, caller: Caller, step: Step, action: str) -> None:
    journal.log("step.resolved", step.id, step.node, action=action, by=caller.name)
    audit.record(journal.session, caller, "step.resolved", step.run_id, step=step.id, action=action)


def _yields(platform: Platform, block_id: str, outputs: dict[str, Json]) -> list[list[Json]]:
    if outputs and block_id not in platform.registry:
        raise Invalid(f"The block {block_id} is not installed, so its outputs cannot be checked.")
    yields = []
    for pin, given in outputs.items():
        many = pin in platform.registry[block_id].streams and isinstance(given, list)
        try:
            yields += [
                [pin, check_output(platform.registry.blocks[block_id], pin, v)] for v in (given if many else [given])
            ]
        except BlockError as error:
            raise Invalid(error.message) from None
    return yields
