"""A workspace's credit and its own prices."""

from decimal import Decimal
from uuid import UUID, uuid4

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.engine.state import Reason
from perdure.llm import prices
from perdure.services import records
from perdure.services.platform import Platform
from perdure.store import ledger
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Account, Entry, Price, Run, Step


async def balance(platform: Platform, workspace: UUID) -> Account:
    async with platform.database.transaction() as session:
        return await ledger.account(session, workspace)


async def entries(platform: Platform, workspace: UUID, run: UUID | None, paging: Paging) -> Page[Entry]:
    query = select(Entry).where(Entry.workspace_id == workspace)
    async with platform.database.transaction() as session:
        return await page(session, query.where(Entry.run_id == run) if run else query, paging, Entry.id)


async def grant(platform: Platform, workspace: UUID, credits: float, key: str | None) -> Account:
    async with platform.database.transaction() as session:
        await ledger.grant(session, workspace, ledger.micros(credits), key or str(uuid4()))
    return await _let_runs_go_on(platform, workspace)


async def set_overage(platform: Platform, workspace: UUID, credits: float | None) -> Account:
    async with platform.database.transaction() as session:
        account = await ledger.account(session, workspace, lock=True)
        account.overage = None if credits is None else ledger.micros(credits)
    return await _let_runs_go_on(platform, workspace)


async def _let_runs_go_on(platform: Platform, workspace: UUID) -> Account:
    unfinished = select(Run.id).where(Run.workspace_id == workspace, col(Run.finished_at).is_(None))
    short = select(Step.run_id).where(
        col(Step.run_id).in_(unfinished), col(Step.finished_at).is_(None), Step.reason == Reason.CREDITS.value
    )
    async with platform.database.transaction() as session:
        runs = (await session.exec(short.distinct())).all()
    for run in runs:
        async with platform.journal(workspace, run) as journal:
            await records.wake_spenders(journal)
    return await balance(platform, workspace)


async def set_price(platform: Platform, workspace: UUID, model: str, input: float, output: float) -> None:
    price = {"input": Decimal(str(input)), "output": Decimal(str(output))}
    row = insert(Price).values(workspace_id=workspace, model=model, **price)
    async with platform.database.transaction() as session:
        await session.exec(row.on_conflict_do_update(index_elements=["workspace_id", "model"], set_=price))


async def own_prices(platform: Platform, workspace: UUID, paging: Paging) -> Page[Price]:
    async with platform.database.transaction() as session:
        return await page(session, select(Price).where(Price.workspace_id == workspace), paging, Price.model)


async def own_price(platform: Platform, workspace: UUID, model: str) -> prices.Price | None:
    async with platform.database.transaction() as session:
        row = await session.get(Price, (workspace, model))
    return prices.Price(row.input, row.output) if row else None
