"""Hands to Temporal what the database has accepted. A row is deleted only after Temporal has taken it, and
Temporal or the workflow ignores one that it gets twice, so any number of relays may run."""

import asyncio
import logging
from datetime import timedelta
from uuid import UUID

from sqlmodel import col, delete, select
from temporalio.client import Client
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from perdure.errors import Unavailable
from perdure.services.plans import Plans
from perdure.store.database import Database
from perdure.store.tables import Outbox, now
from perdure.workflows import messages

START, CANCEL, TERMINATE = "start", "cancel", "terminate"
SWEEP_SECONDS = 1

_RPC_TIMEOUT = timedelta(seconds=5)
_log = logging.getLogger(__name__)


class Relay:
    def __init__(self, database: Database, temporal: Client, plans: Plans) -> None:
        self._database, self._temporal, self._plans = database, temporal, plans
        self._sending: dict[UUID, asyncio.Task[None]] = {}
        self._again: set[UUID] = set()

    def send_soon(self, run: UUID, first: Outbox | None = None) -> None:
        """Sends a run's rows in the background. A new run's only row can be handed over, to save reading it back."""
        if run in self._sending:
            self._again.add(run)
        else:
            self._sending[run] = asyncio.create_task(self._send_all(run, first))

    async def sweep(self) -> None:
        """Sends what a crash or an outage has left. Runs until cancelled."""
        try:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                stale = select(Outbox.run_id).where(Outbox.created_at < now() - timedelta(seconds=SWEEP_SECONDS))
                try:
                    async with self._database.transaction() as session:
                        runs = (await session.exec(stale.distinct().limit(200))).all()
                except Unavailable:
                    continue
                for run in set(runs) - self._sending.keys():
                    self.send_soon(run)
        finally:
            for task in self._sending.values():
                task.cancel()

    async def _send_all(self, run: UUID, first: Outbox | None) -> None:
        try:
            while True:
                self._again.discard(run)
                rows = [first] if first else await self._rows(run)
                for row in rows:
                    await self._send(row)
                async with self._database.transaction() as session:
                    await session.exec(delete(Outbox).where(col(Outbox.id).in_([row.id for row in rows])))
                if run not in self._again:
                    return
                first = None
        except (RPCError, Unavailable) as error:
            _log.warning("Run %s has a message that Temporal has not taken yet: %s", run, error)
        finally:
            del self._sending[run]

    async def _rows(self, run: UUID) -> list[Outbox]:
        query = select(Outbox).where(Outbox.run_id == run).order_by(col(Outbox.id)).limit(500)
        async with self._database.transaction() as session:
            return list(await session.exec(query))

    async def _send(self, row: Outbox) -> None:
        handle = self._temporal.get_workflow_handle(str(row.run_id))
        try:
            if row.kind == START:
                await self._start(row)
            elif row.kind == CANCEL:
                await handle.cancel(rpc_timeout=_RPC_TIMEOUT)
            elif row.kind == TERMINATE:
                await handle.terminate(reason="Stopped by force through Perdure.", rpc_timeout=_RPC_TIMEOUT)
            else:
                await handle.signal(row.kind, row.body, rpc_timeout=_RPC_TIMEOUT)
        except WorkflowAlreadyStartedError:
            pass
        except RPCError as error:
            # Rows go in order, so the workflow has been started: if it is not found, it has ended.
            if row.kind == START or error.status != RPCStatusCode.NOT_FOUND or "amespace" in error.message:
                raise

    async def _start(self, row: Outbox) -> None:
        body = row.body
        program = await self._plans.load(row.workspace_id, body["plan"])
        run = messages.RunRef(row.run_id, row.workspace_id, program.ref, body["is_retry"], body.get("dry", False))
        attributes = [
            SearchAttributePair(messages.GRAPH_ATTRIBUTE, program.plan.name),
            SearchAttributePair(messages.WORKSPACE_ATTRIBUTE, str(row.workspace_id)),
        ]
        await self._temporal.start_workflow(
            messages.WORKFLOW,
            messages.Start(run, program.outline, body["state"]),
            id=str(row.run_id),
            task_queue=messages.TASK_QUEUE,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            search_attributes=TypedSearchAttributes(attributes),
            static_summary=f"{program.plan.name}, version {body['version']}",
            request_eager_start=True,
            rpc_timeout=_RPC_TIMEOUT,
        )
