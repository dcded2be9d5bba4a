import asyncio
import random
from collections import Counter
from contextlib import suppress

import asyncpg
import pytest
from sqlalchemy import func
from sqlmodel import select

from perdure.errors import Unavailable
from perdure.services import audit
from perdure.services.money import credits
from perdure.store import journal, ledger
from perdure.store.ledger import Charge
from perdure.store.tables import Entry, Run


async def new_run(platform, ada, budget=None):
    run = Run(workspace_id=ada.workspace, graph="g", version=1, plan="", inputs=[{}], started_by="ada", budget=budget)
    run.finished_at, run.status = run.created_at, "completed"
    async with platform.database.transaction() as session:
        session.add(run)
    return run.id


async def entries(platform, ada):
    async with platform.database.transaction() as session:
        return (await session.exec(select(Entry).where(Entry.workspace_id == ada.workspace).order_by(Entry.id))).all()


async def test_repeating_any_write_changes_nothing_and_a_late_result_corrects_an_estimate(platform, ada):
    run = await new_run(platform, ada)
    for change in (
        lambda j: ledger.hold(j.session, j.run, Charge(f"{run}/a", "s"), 10),
        lambda j: ledger.settle_orphans(j.session, j.run),
        lambda j: ledger.settle(j.session, j.run, Charge(f"{run}/a", "s"), 4),
        lambda j: ledger.release(j.session, j.run, Charge(f"{run}/a", "s")),
    ):
        for _ in range(2):
            async with platform.journal(ada.workspace, run) as entry:
                await change(entry)

    written = [(e.kind, e.amount, e.estimated) for e in await entries(platform, ada)]
    assert (written, entry.run.cost, entry.run.held) == (
        [("hold", 10, False), ("settle", 10, True), ("correction", 6, False)],
        4,
        0,
    )


@pytest.mark.parametrize("seed", range(5))
async def test_racing_holds_and_kills_never_pass_a_budget_or_the_balance(platform, ada, seed):
    rng = random.Random(seed)
    await credits.set_overage(platform, audit.on_behalf(ada.workspace, "ada"), 0)
    await credits.grant(platform, audit.on_behalf(ada.workspace, "ada"), 300 / ledger.MICROS, None)
    runs = [await new_run(platform, ada, budget) for budget in (60, 120, None)]

    async def spend(number, run, bound, cost, killed_in):
        # Straight at the row's lock, as workers in different processes would be.
        with suppress(Unavailable):
            for action, amount in ((ledger.hold, bound), (ledger.settle, cost)):
                async with platform.database.transaction() as session:
                    locked = await journal.lock(session, ada.workspace, run)
                    if await action(session, locked, Charge(f"{run}/{number}", "s"), amount):
                        return
                    if action is killed_in:
                        await session.flush()
                        await session.exec(select(func.pg_terminate_backend(func.pg_backend_pid())))

    kills = [ledger.hold, ledger.settle, ledger.settle, *[None] * 7]
    plans = [
        (rng.choice(runs), bound := rng.randint(1, 30), rng.randint(0, bound), rng.choice(kills)) for _ in range(60)
    ]
    await asyncio.gather(*(spend(number, *plan) for number, plan in enumerate(plans)))
    for run in runs:
        async with platform.journal(ada.workspace, run) as entry:
            await ledger.settle_orphans(entry.session, entry.run)

    sums, by_run = Counter(), Counter()
    for entry in await entries(platform, ada):
        sums[entry.source] -= entry.amount
        sums[entry.target] += entry.amount
        by_run[entry.run_id] += entry.amount * ((entry.source == "available") - (entry.target == "available"))
        assert (sums["available"] >= 0, by_run[runs[0]] <= 60, by_run[runs[1]] <= 120) == (True, True, True)
    account = await credits.balance(platform, ada.workspace)
    assert (account.available, account.held, account.spent) == (sums["available"], 0, sums["spent"])
    assert account.spent > 50


@pytest.mark.parametrize("statement", ["UPDATE ledger SET amount = 1", "DELETE FROM ledger", "TRUNCATE ledger"])
def test_the_database_itself_refuses_to_change_an_entry(stack, ada, statement):
    ada.post("/credits/grants", {"credits": 1})

    with pytest.raises(asyncpg.RaiseError, match="never changed"):
        stack.sql(statement)
