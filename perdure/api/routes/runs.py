from typing import Annotated, Any, Literal
from uuid import UUID

import fastapi
from fastapi import APIRouter, Query
from pydantic import Field

from perdure.api.common import MAX_NUMBER, App, Approver, Body, IdempotencyKey, Listing, Pages, Runner, Viewer
from perdure.api.views import RunStatus, RunView, StepStatus, StepView, run_view, step_view
from perdure.errors import Invalid
from perdure.graph.model import Credits, Name
from perdure.graph.values import flaw
from perdure.llm.providers import provider_of
from perdure.services import control, runs, starting
from perdure.store.pages import Paging

router = APIRouter(tags=["runs"])

MAX_WAIT = 3600
_Version = Annotated[int, Field(ge=1, le=MAX_NUMBER)]


class NewRun(Body):
    graph: Name
    version: _Version | None = None
    inputs: dict[str, Any] | None = Field(default=None, description='A file is `{"name": ..., "base64": ...}`.')
    budget: Credits | None = None
    dry_run: bool = Field(default=False, description="Only pure blocks really run, and the cost is estimated.")
    imitate: str | None = Field(default=None, description="For a dry run: a model that makes up results, at a cost.")


class Retry(Body):
    from_: Annotated[str, Field(pattern=r"^[\w:.-]+$")] | None = Field(
        default=None, alias="from", description="A step, or a node that fired once, to run afresh."
    )
    with_: dict[str, Any] = Field(default={}, alias="with", description="Changed inputs of that step.")
    inputs: dict[str, Any] = Field(default={}, description="Changed inputs of the graph.")
    version: _Version | None = None
    budget: Credits | None = None


class Cancel(Body):
    force: bool = Field(default=False, description="End it now, without a worker and without waiting for its steps.")


class Budget(Body):
    budget: Credits | None


class Resolution(Body):
    action: Literal["retry", "done", "fail"]
    outputs: dict[str, Any] | None = None


@router.post("/runs")
async def start_run(body: NewRun, caller: Runner, app: App, key: IdempotencyKey = None) -> RunView:
    """Start a run. Once this has answered, the run will happen."""
    if body.imitate is not None and not (body.dry_run and provider_of(body.imitate)):
        raise Invalid('"imitate" goes with "dry_run", and takes a model such as openai/gpt-5-mini.')
    dry_run = {"imitate": body.imitate} if body.dry_run else None
    order = starting.Order(body.graph, body.version, body.inputs or {}, body.budget, dry_run=dry_run)
    return await run_view(app, await starting.start(app, caller, order, key))


@router.get("/runs")
async def list_runs(
    caller: Viewer,
    app: App,
    graph: str | None = None,
    status: RunStatus | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    cursor: str | None = None,
) -> Listing[RunView]:
    """List runs, newest first."""
    page = await runs.listing(app, caller.workspace, graph, status, Paging(limit, cursor))
    return Listing(items=[await run_view(app, run, whole=False) for run in page.items], next_cursor=page.next_cursor)


@router.get("/runs/{run_id}")
async def read_run(
    run_id: UUID, caller: Viewer, app: App, wait: Annotated[float, Query(ge=0, le=MAX_WAIT)] = 0
) -> RunView:
    """Return a run: with `wait`, as soon as it has ended or waits for a person, and after that many seconds at most."""
    return await run_view(app, await runs.settled(app, caller, run_id, wait))


@router.get("/runs/{run_id}/steps")
async def list_steps(
    run_id: UUID, caller: Viewer, app: App, paging: Pages, node: str | None = None, status: StepStatus | None = None
) -> Listing[StepView]:
    """List a run's steps in the order in which they began."""
    page = await runs.steps(app, caller.workspace, run_id, node, status, paging)
    return Listing(items=[await step_view(step) for step in page.items], next_cursor=page.next_cursor)


@router.get("/runs/{run_id}/steps/{step}")
async def read_step(run_id: UUID, step: str, caller: Viewer, app: App) -> StepView:
    """Return a step with all its inputs and outputs, however large."""
    return await step_view(await runs.step(app, caller.workspace, run_id, step), app.values(caller.workspace, run_id))


@router.post("/runs/{run_id}/steps/{step}/resolve")
async def resolve_step(
    run_id: UUID, step: str, body: Resolution, caller: Approver, app: App, key: IdempotencyKey = None
) -> RunView:
    """Say what became of a step of unknown outcome: send it again, take it as done, or fail it."""
    return await run_view(app, await control.resolve(app, caller, run_id, step, body.action, body.outputs or {}, key))


@router.post("/runs/{run_id}/cancel")
async def cancel_run(run_id: UUID, caller: Runner, app: App, body: Cancel | None = None) -> RunView:
    """Stop a run: open requests are dropped, approvals withdrawn and holds released. Nothing is undone."""
    return await run_view(app, await control.cancel(app, caller, run_id, force=bool(body and body.force)))


@router.post("/runs/{run_id}/pause")
async def pause_run(run_id: UUID, caller: Runner, app: App) -> RunView:
    """Let running steps finish, and start no more."""
    return await run_view(app, await control.set_paused(app, caller, run_id, True))


@router.post("/runs/{run_id}/resume")
async def resume_run(run_id: UUID, caller: Runner, app: App) -> RunView:
    return await run_view(app, await control.set_paused(app, caller, run_id, False))


@router.post("/runs/{run_id}/retry")
async def retry_run(run_id: UUID, caller: Runner, app: App, body: Retry | None = None) -> RunView:
    """Start a new run that reuses this one's finished steps. Asking again gives the same new run."""
    body = body or Retry()
    changes = starting.Changes(body.version, body.inputs, body.budget, body.from_, body.with_)
    return await run_view(app, await starting.retry(app, caller, run_id, changes))


@router.post("/runs/{run_id}/signals/{name}")
async def send_signal(
    run_id: UUID,
    name: Name,
    caller: Runner,
    app: App,
    payload: Annotated[Any, fastapi.Body()] = None,
    key: IdempotencyKey = None,
) -> RunView:
    """Send the body to the `flow.wait` step that waits for this name, now or later."""
    if reason := "is not sent as application/json" if isinstance(payload, bytes) else flaw(payload):
        raise Invalid(f"The body {reason}.")
    return await run_view(app, await control.send_signal(app, caller, run_id, name, payload, key))


@router.post("/runs/{run_id}/budget")
async def set_budget(run_id: UUID, body: Budget, caller: Runner, app: App) -> RunView:
    """Change a run's budget, or lift it with null. Steps that wait for budget try again."""
    return await run_view(app, await control.set_budget(app, caller, run_id, body.budget))
