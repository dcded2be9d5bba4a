"""Tells whether this build can take over an installation. It reads, and changes nothing: not even the schema."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from sqlmodel import col, select
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from perdure.activities.worker import SANDBOX
from perdure.blocks.registry import installed
from perdure.errors import PerdureError
from perdure.graph.explain import listed
from perdure.graph.plan import ERROR, INPUTS, Plan
from perdure.services.encryption import Cipher
from perdure.services.plans import Plans
from perdure.settings import S3, Settings
from perdure.store.database import SCHEMA_VERSION, Database
from perdure.store.history_keys import HistoryKeys
from perdure.store.objects import Objects
from perdure.store.tables import Outbox, Run
from perdure.store.vault import Vault
from perdure.store.vault_policy import HISTORY_KEY
from perdure.store.vault_session import VaultSession
from perdure.workflows import messages
from perdure.workflows.payloads import CONVERTER
from perdure.workflows.run import RunGraph


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str


def replayer(converter: DataConverter = CONVERTER) -> Replayer:
    return Replayer(workflows=[RunGraph], data_converter=converter, workflow_runner=SANDBOX)


async def examine(settings: Settings) -> list[Finding]:
    logging.getLogger("temporalio").setLevel(logging.CRITICAL)
    database, session = Database(settings.database_url), VaultSession(settings.vault)
    keys = HistoryKeys(session)
    try:
        findings = [
            await _attempt("postgres", _schema(database)),
            await _attempt("vault", _vault(session)),
            await _attempt("temporal", _temporal(settings)),
        ]
        if findings[0].ok and findings[2].ok:
            cipher = Cipher(keys, database, encrypts=False, patient=False)
            findings += await _live_runs(database, await _client(settings), cipher)
        if settings.encrypt_history:
            findings.append(await _attempt("history", _history_key(keys)))
        if settings.files.s3:
            findings.append(await _attempt("s3", _bucket(settings.files.s3)))
        return findings
    finally:
        await session.close()
        await database.close()


async def _attempt(check: str, work: Awaitable[str]) -> Finding:
    try:
        return Finding(check, True, await work)
    except Exception as error:  # Whatever keeps a service from answering is the finding.
        return Finding(check, False, str(error).splitlines()[0] if str(error) else type(error).__name__)


async def _schema(database: Database) -> str:
    found = await database.schema_version()
    if found is None:
        raise PerdureError("The database has no Perdure tables. A server creates them when it first starts.")
    return f"schema {found}" + (f", which a server will migrate to {SCHEMA_VERSION}" if found != SCHEMA_VERSION else "")


async def _vault(session: VaultSession) -> str:
    await Vault(session).check()
    return f"unsealed, and takes {await session.describe()}"


async def _bucket(s3: S3) -> str:
    await Objects(s3).check(s3.bucket)
    return f"the bucket {s3.bucket} answers"


async def _history_key(keys: HistoryKeys) -> str:
    return f"encrypted with version {await keys.check()} of the key {HISTORY_KEY}"


async def _client(settings: Settings) -> Client:
    return await Client.connect(
        settings.temporal_address, namespace=settings.temporal_namespace, data_converter=CONVERTER
    )


async def _temporal(settings: Settings) -> str:
    client = await _client(settings)
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=messages.TASK_QUEUE),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    queue = await client.workflow_service.describe_task_queue(request, timeout=timedelta(seconds=5))
    return f"workers seen lately: {len(queue.pollers)}"


async def _live_runs(database: Database, client: Client, cipher: Cipher) -> list[Finding]:
    async with database.transaction() as session:
        live = (
            await session.exec(select(Run.id, Run.workspace_id, Run.plan).where(col(Run.finished_at).is_(None)))
        ).all()
        unsent = set(await session.exec(select(Outbox.run_id)))
    plans, faults, replayed = Plans(database, installed()), [], 0
    for workspace, ref in {(workspace, ref) for _, workspace, ref in live}:
        plan = (await plans.load(workspace, ref)).plan
        runs = listed((str(run) for run, *its in live if its == [workspace, ref]), most=3)
        faults += [Finding("blocks", False, f'"{plan.name}" needs {need}. Runs: {runs}') for need in _unmet(plan)]

    async def histories() -> AsyncIterator[WorkflowHistory]:
        for run, _, _ in live:
            if history := await _history(client, run):
                yield history
            elif run not in unsent:
                faults.append(Finding("replay", False, f"Run {run} has no workflow in Temporal."))

    async with replayer(cipher.converter()).workflow_replay_iterator(histories()) as results:
        async for result in results:
            replayed += 1
            if result.replay_failure:
                reason = str(result.replay_failure)[:300]
                faults.append(Finding("replay", False, f"Run {result.history.workflow_id} does not replay: {reason}"))
    passed = {
        "blocks": "all that live runs use are installed",
        "replay": f"live runs that replay on this build: {replayed}",
    }
    return faults + [
        Finding(check, True, text) for check, text in passed.items() if all(f.check != check for f in faults)
    ]


async def _history(client: Client, run: UUID) -> WorkflowHistory | None:
    try:
        return await asyncio.wait_for(client.get_workflow_handle(str(run)).fetch_history(), 60)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


def _unmet(plan: Plan) -> list[str]:
    """The blocks and pins that a plan uses and this build lacks."""
    registry, needs = installed(), set()
    for graph in plan.graphs.values():
        for node in graph.actions():
            if node.block not in registry:
                needs.add(f"the block {node.block}, which is not installed")
                continue
            used = {*node.constants, *(str(target[0]) for i in node.wires if (target := graph.wires[i].target))}
            needs |= {
                f"the input {pin} of {node.block}" for pin in used - registry[node.block].inputs["properties"].keys()
            }
        for source in (source for wire in graph.wires for source in wire.sources if source.node != INPUTS):
            block = graph.nodes[source.node].block
            if block in registry and source.pin not in (None, ERROR, INPUTS, *registry[block].outputs["properties"]):
                needs.add(f"the output {source.pin} of {block}")
    return sorted(needs)
