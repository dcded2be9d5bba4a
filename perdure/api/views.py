"""Runs and steps as the API shows them. Amounts are in credits."""

from datetime import datetime
from typing import Any, Literal
from urllib.parse import quote
from uuid import UUID

from pydantic import BaseModel, Field

from perdure.engine.state import Note
from perdure.graph.values import Json
from perdure.services import health, runs
from perdure.services.platform import Platform
from perdure.store.ledger import MICROS
from perdure.store.tables import Run, Step
from perdure.store.values import Values, decode

RunStatus = Literal["queued", "running", "waiting", "paused", "completed", "failed", "cancelled"]
StepStatus = Literal["running", "waiting", "outcome_unknown", "completed", "failed", "cancelled", "skipped"]


class WaitView(BaseModel):
    reason: Literal["approval", "signal", "timer", "budget", "credits", "outcome_unknown", "run", "worker"]
    node: str | None
    since: datetime
    step: str | None = None
    run: UUID | None = Field(default=None, description="The step's run: this one, or one that it has started.")
    until: datetime | None = None
    detail: str | None = None


class RunView(BaseModel):
    id: UUID
    graph: str
    version: int = Field(description="0 for a graph that is not stored.")
    status: RunStatus
    waiting_for: list[WaitView] = Field(description="At most 100; those that wait for a person come first.")
    inputs: dict[str, Any] | None = Field(description="In a list of runs, null if over 32 KB.")
    outputs: dict[str, Any] | None = Field(
        description="Empty until the run ends. In a list of runs, null if over 32 KB."
    )
    errors: list[Note]
    warnings: list[Note]
    skipped: list[str] = Field(description="The nodes that never fired.")
    cost: float = Field(description="With that of the runs that it has started.")
    budget: float | None
    dry_run: bool
    estimate: float | None = Field(description="For a dry run: the most that its steps could have cost.")
    parent: UUID | None = Field(description="The run that started this one.")
    temporal_url: str | None
    retry_of: UUID | None
    retried_by: UUID | None
    started_by: str
    created_at: datetime
    finished_at: datetime | None = Field(description="Null for a cancelled run whose steps are still stopping.")


class StepView(BaseModel):
    id: str
    node: str
    scope: str = Field(description="Empty in the run's own graph.")
    block: str
    status: StepStatus
    attempts: int
    inputs: dict[str, Any]
    outputs: dict[str, Any] = Field(description="A pin that streams has a list.")
    omitted: list[str] = Field(description="Large inputs and outputs, which only the step's own route gives.")
    error: Note | None
    progress: dict[str, int] | None = Field(description="For a sub-graph: `total`, `done` and `failed`.")
    cost: float
    estimate: float | None
    model: str | None
    usage: dict[str, int] | None = Field(description="The tokens that the model reported, over all attempts.")
    idempotency_key: str | None
    reused_from: UUID | None = Field(description="The earlier run whose result this step took over.")
    started_at: datetime
    finished_at: datetime | None


async def run_view(platform: Platform, run: Run, *, whole: bool = True) -> RunView:
    stall = None
    if whole:
        run, stall = await health.examine(platform, run)
    waits, retried_by = await runs.surroundings(platform, run)
    waiting_for = [
        {
            "reason": step.reason,
            "node": step.node,
            "since": step.since,
            "step": step.id,
            "until": step.until,
            "run": step.run_id,
        }
        | {"detail": step.error["message"] if step.error and step.status == "outcome_unknown" else None}
        for step in waits
    ]
    if stall:
        waiting_for.append({"reason": "worker", "node": None, "since": stall.since, "detail": stall.detail})
    values, settings = platform.values(run.workspace_id, run.id) if whole else None, platform.settings
    link = (
        f"{(settings.temporal_ui or '').rstrip('/')}/namespaces/{quote(settings.temporal_namespace)}/workflows/{run.id}"
    )
    return RunView.model_validate(
        {name: getattr(run, name) for name in RunView.model_fields.keys() & Run.model_fields.keys()}
        | {
            "status": runs.status_of(run, waits),
            "waiting_for": waiting_for,
            "inputs": await _value(run.inputs, values),
            "outputs": await _value(run.outputs or [{}], values),
            "cost": await runs.cost_of(platform, run) / MICROS,
            "dry_run": bool(run.dry_run),
            "estimate": run.estimate and run.estimate / MICROS,
            "budget": None if run.budget is None else run.budget / MICROS,
            "temporal_url": link if settings.temporal_ui else None,
            "retried_by": retried_by,
        }
    )


async def step_view(step: Step, values: Values | None = None) -> StepView:
    sides: dict[str, Json] = {"inputs": {}, "outputs": {}, "omitted": []}
    for side, pins in (("inputs", step.inputs), ("outputs", step.outputs)):
        for pin, entry in (pins or {}).items():
            if values or decode(entry).ref is None:
                sides[side][pin] = await _value(entry, values)
            else:
                sides["omitted"].append(f"{side}.{pin}")
    key = None if step.effect == "pure" else step.idempotency_key
    shared = {name: getattr(step, name) for name in StepView.model_fields.keys() & Step.model_fields.keys()}
    return StepView.model_validate(
        shared
        | sides
        | {"cost": step.cost / MICROS, "estimate": step.estimate and step.estimate / MICROS, "idempotency_key": key}
    )


async def _value(entry: Json, values: Values | None) -> Json:
    return await values.value(decode(entry)) if values else decode(entry).value
