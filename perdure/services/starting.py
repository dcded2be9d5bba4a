"""Starts runs and retries. A run that is accepted will happen; of one that is refused, nothing is stored."""

import time
from dataclasses import dataclass, field
from uuid import UUID

from sqlmodel import col, select

from perdure.engine import snapshot
from perdure.engine.scheduler import first_state
from perdure.errors import Conflict, Invalid
from perdure.graph.explain import listed, suggest
from perdure.graph.inputs import bind
from perdure.graph.plan import ROOT, Graph, Lane, Node, Plan
from perdure.graph.reading import Document
from perdure.graph.values import Json, digest, flaw
from perdure.services import control, graphs, outbox, records, runs
from perdure.services.access import Caller
from perdure.services.credentials import needs
from perdure.services.money import credits, tiers
from perdure.services.plans import Program
from perdure.services.platform import Platform
from perdure.services.storage.inputs import FileInputs
from perdure.store import ledger
from perdure.store.database import Session, lock_name
from perdure.store.journal import Journal, lock
from perdure.store.tables import Outbox, Run, Step
from perdure.store.values import decode, encode

UNSTORED = 0
"""The version of a run whose graph came with it."""


@dataclass(frozen=True)
class Order:
    graph: str
    version: int | None = None
    inputs: dict[str, Json] = field(default_factory=dict)
    budget: float | None = None
    document: Document | None = None
    """A graph that is not stored, in place of a name."""
    dry_run: dict[str, Json] | None = None


@dataclass(frozen=True)
class Changes:
    """What a retry does differently."""

    version: int | None = None
    inputs: dict[str, Json] = field(default_factory=dict)
    budget: float | None = None
    step: str | None = None
    step_inputs: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class Parent:
    """The step that starts a run."""

    run: Run
    step: str
    fail_at_cap: bool
    kept: float

    def adopt(self, child: Run) -> None:
        child.parent, child.parent_step = self.run.id, self.step
        child.family, child.depth = self.run.family or self.run.id, self.run.depth + 1


async def start(
    platform: Platform, caller: Caller, order: Order, key: str | None = None, parent: Parent | None = None
) -> Run:
    """The same `key` again gives the same run. A run may be started by a step of its `parent`."""
    plans, workspace = platform.plans, caller.workspace
    if order.document:
        version, program = UNSTORED, await plans.of_compiled(workspace, await plans.compile(order.document))
    else:
        version = await graphs.version_of(platform, workspace, order.graph, order.version)
        program = await plans.of_version(workspace, order.graph, version)
    program = await plans.cautious(workspace, program, parent.fail_at_cap, parent.kept) if parent else program
    budget = program.budget if order.budget is None else order.budget
    asked = {name: getattr(order, name) for name in ("graph", "version", "inputs", "budget")}
    asked |= {"dry_run": order.dry_run} if order.dry_run else {}
    run = Run(
        workspace_id=workspace,
        graph=program.plan.name,
        version=version,
        plan=program.ref,
        budget=None if budget is None else ledger.micros(budget),
        dry_run=order.dry_run,
        idempotency_key=key,
        request_digest=None if key is None else digest(asked),
        started_by=caller.name,
        scopes=caller.scopes,
    )
    if parent:
        parent.adopt(run)
    return await _accept(platform, run, program, order.inputs)


async def retry(
    platform: Platform, caller: Caller, run_id: UUID, changes: Changes, parent: Parent | None = None
) -> Run:
    """A run has at most one retry, so that two can never both repeat what is left of its work."""
    old = await runs.get(platform, caller.workspace, run_id)
    if old.finished_at is None:
        raise Conflict("The run has not ended. Wait for it, or cancel it first.")
    async with platform.database.transaction() as session:
        for undo in await records.doubtful_undos(session, old.id):
            advice = f"Find out, and say so first: perdure resolve {old.id} {undo.id} done|fail"
            raise Conflict(f"A retry must know whether {undo.id} took effect. {advice}", code="outcome-unknown")
    if changes.version is None:
        program = await platform.plans.load(caller.workspace, old.plan)
    else:
        version = await graphs.version_of(platform, caller.workspace, old.graph, changes.version)
        program = await platform.plans.of_version(caller.workspace, old.graph, version)
    run = Run(
        workspace_id=caller.workspace,
        graph=old.graph,
        version=changes.version or old.version,
        plan=program.ref,
        budget=old.budget if changes.budget is None else ledger.micros(changes.budget),
        request_digest=digest(vars(changes)),
        retry_of=old.id,
        lineage=[str(old.id), *old.lineage],
        redo=old.redo,
        dry_run=old.dry_run,
        depth=old.depth,
        started_by=caller.name,
        scopes=caller.scopes,
    )
    if parent:
        parent.adopt(run)
    elif old.family and run.budget is None and changes.budget is None:  # It no longer shares the budget that it had.
        run.budget = (await runs.get(platform, caller.workspace, old.family)).budget
    if changes.inputs or changes.version:  # Items may move, so a step's id no longer tells it from its equals.
        run.redo = {key: chosen | {"step": None} for key, chosen in old.redo.items()}
    if changes.step is not None:
        step, place = await _chosen_step(platform, old, changes.step, changes.step_inputs)
        kept = old.redo.get(key := records.redo_key(place, step), {}).get("with", {})
        chosen = {"since": str(run.id), "with": kept | changes.step_inputs, "step": None if changes.inputs else step}
        run.redo = {**run.redo, key: chosen}
    elif changes.step_inputs:
        raise Invalid('"with" changes the inputs of one step. Name that step in "from".')
    before = await platform.values(old.workspace_id, old.id).value(decode(old.inputs))
    inputs = {name: value for name, value in before.items() if name in program.plan.graphs[ROOT].inputs}
    return await _accept(platform, run, program, inputs | changes.inputs)


async def _chosen_step(platform: Platform, run: Run, name: str, inputs: dict[str, Json]) -> tuple[str, str]:
    """The id and place of the step that a retry runs afresh, given its id or, if it fired once, its node."""
    query = select(Step).where(Step.run_id == run.id, (Step.id == name) | (Step.node == name), Step.status != "skipped")
    query = query.where((col(Step.id) == name) | ~col(Step.id).regexp_match(r"\.(turn|tools)-[^.:]*$"))
    own = query.where(~col(Step.id).endswith(":undo")).order_by(col(Step.position)).limit(6)
    async with platform.database.transaction() as session:
        steps = {step.id.removesuffix(records.GATE): step for step in await session.exec(own)}
    if len(steps) != 1:
        hint = f"Name one of {listed(steps, 'or')}." if steps else f"`perdure show {run.id}` lists them."
        raise Invalid(f'The run has {"several steps" if steps else "no step"} called "{name}". {hint}')
    step_id, step = steps.popitem()
    if step.block in platform.registry and not step.id.endswith(records.GATE):
        pins = platform.registry[step.block].inputs["properties"]
        for pin in inputs.keys() - pins.keys():
            raise Invalid(f'{step.block} has no input "{pin}". {suggest(pin, pins, "Its inputs are")}')
    return step_id, step.place


async def _accept(platform: Platform, run: Run, program: Program, given: dict[str, Json]) -> Run:
    declared = program.plan.graphs[ROOT].inputs
    files = FileInputs(platform, run.workspace_id, run.id, declared)
    inputs, problems = bind(declared, files.named(given))
    if problems:
        raise Invalid(" ".join(f"{problem.message} {problem.hint}" for problem in problems), problems=problems)
    if reason := flaw(inputs):
        raise Invalid(f"The inputs' object {reason}.")
    run.estimate = 0 if run.dry_run else None
    run.personal = await needs.check_plan(platform, run.workspace_id, run.started_by, _what_runs(run, program.plan))
    await files.stage(inputs)
    async with platform.database.transaction() as session:
        if earlier := await _same_request(session, run):
            return earlier
        if run.parent:
            control.check_live(parent := await lock(session, run.workspace_id, run.parent))
            parent.family, run.paused = run.family, parent.paused
        if not run.dry_run or run.dry_run["imitate"]:
            await credits.check_some_left(session, run.workspace_id)
        await tiers.check_room(session, run.workspace_id, run.family)
        await files.store(session, inputs)
        journal = Journal(session, run, platform.values(run.workspace_id, run.id, session))
        parcel = journal.values.parcel(inputs)
        run.inputs = encode(parcel)
        journal.log("run.queued", by=run.started_by)
        session.add(run)
        await journal.flush()
        deadline = None if program.plan.timeout is None else time.time() + program.plan.timeout
        body = {
            "plan": program.ref,
            "version": run.version,
            "is_retry": run.retry_of is not None,
            "dry": bool(run.dry_run),
            "state": snapshot.dump(first_state(parcel, deadline, run.paused)),
        }
        session.add(row := Outbox(run_id=run.id, workspace_id=run.workspace_id, kind=outbox.START, body=body))
    platform.relay.send_soon(run.id, row)
    return run


def _what_runs(run: Run, plan: Plan) -> Plan:
    """Of a dry run, nothing but the model that imitates."""
    if not run.dry_run:
        return plan
    model = run.dry_run["imitate"]
    nodes = {"imitate": Node("ai.extract", Lane.ACTIVITY, constants={"model": model})} if model else {}
    return Plan(plan.name, {ROOT: Graph(nodes)})


async def _same_request(session: Session, run: Run) -> Run | None:
    if run.retry_of is None and run.idempotency_key is None:
        return None
    same = Run.retry_of == run.retry_of if run.retry_of else Run.idempotency_key == run.idempotency_key
    await lock_name(session, f"run/{run.retry_of or run.idempotency_key}")
    earlier = (await session.exec(select(Run).where(Run.workspace_id == run.workspace_id, same))).first()
    if earlier and earlier.request_digest != run.request_digest:
        if run.retry_of:
            raise Conflict(f"The run was already retried, with other changes, as {earlier.id}. Retry that run instead.")
        raise Conflict(f"This Idempotency-Key started run {earlier.id} with another request. Use a new key.")
    return earlier
