"""A hold and its settlement, each committed in a transaction of its own, as a paid step makes them."""

import time
from uuid import uuid4

import uvloop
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
        uvloop.run(_measure(bench.up().database_url or ""))


async def _measure(url: str) -> None:
    """Two databases take turns, so that the machine's changes of pace fall on both alike."""
    new, full = Database(url), Database(url.rpartition("/")[0] + "/full")
    await (admin := await new.connect()).execute('CREATE DATABASE "full"')
    runs = {database: await _prepared(database, entries) for database, entries in ((new, 0), (full, _ENTRIES))}
    await admin.execute("CHECKPOINT")
    await admin.close()
    samples = [[await _sample(database, run) for database, run in runs.items()] for _ in range(_WARM_UP + _SAMPLES)]
    for side, (database, state) in enumerate(((new, "a new ledger"), (full, f"{_ENTRIES:,} entries"))):
        report(f"hold and settle, with {state}", [pair[side][0] for pair in samples[_WARM_UP:]])
        report("  with both transactions, run locks and commits", [pair[side][1] for pair in samples[_WARM_UP:]])
        async with database.transaction() as session:
            account = await ledger.account(session, runs[database].workspace_id)
        assert (account.held, account.spent) == (0, 4 * len(samples))
        await database.close()


async def _prepared(database: Database, entries: int) -> Run:
    await database.migrate()
    await workspaces.ensure_owner(database, str(uuid4()))
    async with database.transaction() as session:
        workspace = (await workspaces.named(session, "default")).id
        session.add(run := Run(workspace_id=workspace, graph="g", version=1, plan="", inputs=[], started_by=""))
        run.finished_at, run.budget = now(), 10**12
    async with database.engine.begin() as connection:
        await connection.execute(text(_FILL), {"workspace": workspace, "count": entries})
    return run


async def _sample(database: Database, run: Run) -> tuple[float, float]:
    """The seconds in the ledger's two functions, and in all."""
    charge, began, within = ledger.Charge(str(uuid4()), "step:1"), time.perf_counter(), 0.0
    for action, amount in ((ledger.hold, 10), (ledger.settle, 4)):
        async with database.transaction() as session:
            locked = await journal.lock(session, run.workspace_id, run.id)
            within -= time.perf_counter()
            assert await action(session, locked, charge, amount) is None
            within += time.perf_counter()
    return within, time.perf_counter() - began
