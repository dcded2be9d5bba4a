"""What the `platform.*` blocks do. They act as the user who started the run, within that user's role of today and the
scopes of the key that they used. Runs that they start share the first run's budget, and ask before sensitive steps."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import cast
from uuid import UUID

from pydantic_core import to_json

from perdure.blocks.context import WorldError
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.reference import entries, pins
from perdure.engine.jobs import RunStep
from perdure.errors import Forbidden, Invalid, PerdureError, TooMany, Unavailable
from perdure.graph.plan import ROOT, Plan
from perdure.graph.reading import read
from perdure.graph.values import Json
from perdure.services import graphs, runs, starting
from perdure.services.access import Caller, Role, Scope
from perdure.services.credentials import needs
from perdure.services.people import members
from perdure.services.platform import Platform
from perdure.store.ledger import MICROS
from perdure.store.pages import Paging
from perdure.store.tables import Run
from perdure.store.values import decode

MAX_DEPTH = 3
_MOST_BLOCKS, _MOST_LISTED = 8, 100


class Errands:
    def __init__(self, platform: Platform, workspace: UUID, run: UUID, plan: Plan, job: RunStep) -> None:
        self._platform, self._workspace, self._run, self._plan, self._job = platform, workspace, run, plan, job

    async def find_blocks(self, query: str) -> list[Json]:
        async with self._acting("read") as (caller, _):
            stored = await needs.at_hand(self._platform, caller.workspace, caller.name)
        words, known = set(re.findall(r"[\w.]+", query.lower())), entries(self._platform.registry)
        if not words:
            return [{"id": entry.id, "description": entry.description.partition("\n")[0]} for entry in known]
        scores = {e.id: sum(3 * (word in e.id) + (word in e.description.lower()) for word in words) for e in known}
        return [
            {
                "id": entry.id,
                "description": entry.description,
                "asks_first": self._platform.registry.blocks[entry.id]._is_risky(),
            }
            | {"pins": [" | ".join(filter(None, pin)) for pin in pins(entry)]}
            | {"needs": needs.lacking(self._platform, entry.id, stored)}
            | {"credentials": [name for name, row in stored.items() if row.provider == entry.provider]}
            for entry in sorted(known, key=lambda entry: -scores[entry.id])[:_MOST_BLOCKS]
            if scores[entry.id]
        ]

    async def read_graphs(self, name: str | None) -> Json:
        async with self._acting("read"):
            if name is not None:
                found = await graphs.get(self._platform, self._workspace, name, None)
                return [{"name": name, "version": found.version, "document": found.document}]
            page = await graphs.listing(self._platform, self._workspace, Paging(1000))
        return [{"name": graph.name, "version": graph.version} for graph in page.items]

    async def check_graph(self, document: Json) -> list[Json]:
        async with self._acting("read"):
            try:
                compiled = await self._platform.plans.compile(read(_file(document)))
                await self._platform.plans.link(self._workspace, compiled)
            except Invalid as error:
                return list(map(asdict, error.problems)) or [{"severity": "error", "message": error.message}]
        return list(map(asdict, compiled.warnings))

    async def save_graph(self, document: Json) -> tuple[str, int]:
        async with self._acting("graphs") as (caller, _):
            saved = await graphs.save(self._platform, caller, _file(document))
        return saved.name, saved.version

    async def start(self, name: str | None, document: Json, inputs: dict[str, Json], key: str) -> str | None:
        """A graph that is not stored can do whatever a stored one can, and so needs the right to store one.

        In a retry, the key finds the run that the step had started before, and a retry of that takes up its work. None
        means that it has not ended yet."""
        async with self._acting("run", *(() if name else ("graphs",))) as (caller, parent):
            if parent.depth >= MAX_DEPTH:
                raise Invalid(f"Runs that start runs are nested {MAX_DEPTH} deep already.", code="depth-limit")
            order = starting.Order(name or "", inputs=inputs, document=None if name else read(_file(document)))
            nodes, own = self._plan.graphs[ROOT].nodes, self._job.step.partition(":")[0]
            kept = self._plan.kept_above + sum(nodes[node].reserve for node in self._job.reserving if node != own)
            above = starting.Parent(parent, self._job.step, self._plan.fail_at_cap, kept)
            run = await starting.start(self._platform, caller, order, key, above)
            while run.parent != self._run and run.status != "completed":
                if run.finished_at is None:
                    return None
                if later := (await runs.surroundings(self._platform, run))[1]:
                    run = await runs.get(self._platform, self._workspace, later)
                else:
                    run = await starting.retry(self._platform, caller, run.id, starting.Changes(), above)
            return str(run.id)

    async def start_block(self, block: str, inputs: dict[str, Json], credential: str | None, key: str) -> str | None:
        spec, name = self._platform.registry.get(block), re.sub(r"\W", "_", block)[:50]
        outputs = {
            pin: {"source": f"{name}.{pin}", "collect": pin in spec.streams}
            for pin in (spec.outputs["properties"] if spec else ())
            if spec and pin != "error"
        }
        node = {"block": block, "with": inputs, "credential": credential}
        return await self.start(
            None, {"format": 1, "name": "block", "nodes": {name: node}, "outputs": outputs}, {}, key
        )

    async def outcome(self, run_id: str, *, steps: bool = False) -> dict[str, Json]:
        async with self._acting(*(("read",) if steps else ())):
            run = await runs.get(self._platform, self._workspace, UUID(run_id))
            waits, _ = await runs.surroundings(self._platform, run)
            outputs = await self._platform.values(run.workspace_id, run.id).value(decode(run.outputs or [{}]))
            found = {
                "id": run_id,
                "graph": run.graph,
                "status": runs.status_of(run, waits),
                "ended": bool(run.finished_at),
            }
            found |= {"outputs": outputs, "errors": run.errors, "warnings": run.warnings, "cost": run.cost / MICROS}
            if steps:
                page = await runs.steps(self._platform, self._workspace, run.id, None, None, Paging(_MOST_LISTED))
                found["steps"] = [
                    row.model_dump(include={"id", "block", "status", "reason", "error"}) for row in page.items
                ]
        return found

    async def recent_runs(self) -> list[Json]:
        async with self._acting("read"):
            page = await runs.listing(self._platform, self._workspace, None, None, Paging(20))
        return [run.model_dump(mode="json", include={"id", "graph", "status", "created_at"}) for run in page.items]

    @asynccontextmanager
    async def _acting(self, *scopes: Scope) -> AsyncIterator[tuple[Caller, Run]]:
        try:
            run = await runs.get(self._platform, self._workspace, self._run)
            async with self._platform.database.transaction() as session:
                if (member := await members.find(session, self._workspace, run.started_by)) is None:
                    raise Forbidden(f"{run.started_by}, who started this run, is no longer a member.")
            caller = Caller(self._workspace, run.started_by, cast(Role, member.role), scopes=run.scopes)
            for scope in scopes:
                caller.require(scope)
            yield caller, run
        except Unavailable as error:
            raise WorldError(error.message) from error
        except TooMany as error:
            raise TryAgain(error.message, code=error.code, after=error.after) from None
        except PerdureError as error:
            details = [f"{p.path}: {p.message} {p.hint}" for p in error.problems[:10] if p.message not in error.message]
            raise BlockError("\n".join([error.message, *details]), code=error.code) from None


def _file(document: Json) -> bytes:
    return document.encode() if isinstance(document, str) else to_json(document)
