"""A hold and its settlement, each committed in a transaction of its own, as a paid step makes them."""

import asyncio
import time
from uuid import uuid4

from sqlalchemy import text

from benchmarks.rig import report, rig
from perdure.services.people import workspaces
from perdure.store import journal, ledger
from perdure.store.database import Database
from perdure.store.tables import Run, now

_SAMPLES, _WARM_UP, _ENTRIES = 1000, 100, 1_000_000
_FILL = """
WITH closed AS (
    INSERT INTO holds (workspace_id, key, run_id, step, amount, state)
    SELECT :workspace, gen_random_uuid()::text, gen_random_uuid(), 'step:1', 1, 'closed'
    FROM generate_series(1, :count / 2) RETURNING *
)
INSERT INTO ledger (workspace_id, key, run_id, step, kind, source, target, amount, estimated, at)
SELECT workspace_id, kind || '/' || key, run_id, step, kind, source, target, amount, false, now()
FROM closed, (VALUES ('hold', 'available', 'held'), ('release', 'held', 'available')) AS moves (kind, source, target)
"""


def measure() -> None:
    with rig() as bench:
        asyncio.run(_measure(Database(bench.up().database_url or "")))


async def _measure(database: Database) -> None:
    async with database.transaction() as session:
        workspace = (await workspaces.named(session, "default")).id
        session.add(run := Run(workspace_id=workspace, graph="g", version=1, plan="", inputs=[], started_by=""))
        run.finished_at, run.budget = now(), 10**12
    await _sample(database, run, "a new ledger")
    async with database.engine.begin() as connection:
        await connection.execute(text(_FILL), {"workspace": workspace, "count": _ENTRIES})
        await connection.execute(text("ANALYZE"))
        await connection.execute(text("CHECKPOINT"))
    await _sample(database, run, f"{_ENTRIES:,} entries")
    async with database.transaction() as session:
        account = await ledger.account(session, workspace)
    assert (account.held, account.spent) == (0, 2 * 4 * (_SAMPLES + _WARM_UP))
    await database.close()


async def _sample(database: Database, run: Run, state: str) -> None:
    own, whole = [], []
    for _ in range(_WARM_UP + _SAMPLES):
        charge, began, within = ledger.Charge(str(uuid4()), "step:1"), time.perf_counter(), 0.0
        for action, amount in ((ledger.hold, 10), (ledger.settle, 4)):
            async with database.transaction() as session:
                locked = await journal.lock(session, run.workspace_id, run.id)
                within -= time.perf_counter()
                assert await action(session, locked, charge, amount) is None
                within += time.perf_counter()
        own.append(within)
        whole.append(time.perf_counter() - began)
    report(f"hold and settle, with {state}", own[_WARM_UP:])
    report("  with both transactions, run locks and commits", whole[_WARM_UP:])
