"""Prices that replace the published ones. A workspace on a tier falls back on those of the operators' workspace."""

from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.blocks.providers import Rates
from perdure.errors import Invalid, NotFound
from perdure.graph.explain import suggest
from perdure.llm import prices
from perdure.services import audit
from perdure.services.access import FIRST_WORKSPACE, Caller
from perdure.services.money import credits
from perdure.services.platform import Platform
from perdure.store.database import Database, Session, driver_of
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import BlockPrice, Price, Workspace

_Table = TypeVar("_Table", Price, BlockPrice)

_NEAREST = """
AND (price.workspace_id = own.id
    OR own.tier IS NOT NULL AND price.workspace_id = (SELECT id FROM workspaces WHERE name = $3))
WHERE own.id = $1 ORDER BY price.workspace_id = own.id DESC LIMIT 1
"""
_TERMS = f"""
SELECT coalesce(rate, 1) AS rate, run, second, byte FROM workspaces own LEFT JOIN tiers ON tiers.name = own.tier
LEFT JOIN block_prices price ON block = $2 {_NEAREST}"""
_OF_MODEL = f"""
SELECT input, output, cache_read, cache_write, context_window, max_output FROM workspaces own
JOIN prices price ON model = $2 {_NEAREST}"""


async def terms(session: Session, workspace: UUID, block: str) -> tuple[Decimal, Rates | None]:
    """The tier's rate, and the price set for a block. Every step with an effect asks, hence one plain query."""
    [(rate, *own)] = await (await driver_of(session)).fetch(_TERMS, workspace, block, FIRST_WORKSPACE)
    return rate, None if own[0] is None else Rates(*own)


async def of_model(database: Database, workspace: UUID, model: str) -> prices.Price | None:
    async with database.reading() as driver:
        found = await driver.fetchrow(_OF_MODEL, workspace, model, FIRST_WORKSPACE)
    return prices.Price(*found) if found else None


async def of_models(database: Database, workspace: UUID) -> dict[str, prices.Price]:
    async with database.transaction() as session:
        return {row.model: _price(row) for row in await session.exec(_in_force(Price, Price.model, workspace))}


def _price(row: Price) -> prices.Price:
    return prices.Price(row.input, row.output, row.cache_read, row.cache_write, row.context_window, row.max_output)


async def listing(database: Database, table: type[_Table], workspace: UUID, paging: Paging) -> Page[_Table]:
    async with database.transaction() as session:
        return await page(session, _in_force(table, _subject(table), workspace), paging, _subject(table))


async def put(platform: Platform, by: Caller, table: type[_Table], name: str, amounts: dict[str, Any]) -> None:
    if table is BlockPrice:
        if (block := platform.registry.blocks.get(name)) is None:
            raise Invalid(f'There is no block "{name}". {suggest(name, sorted(platform.registry), "The blocks are")}')
        if block.effect == "pure":
            raise Invalid(f"{name} is pure, and so is always free.")
    values = {part: Decimal(str(amount)) if isinstance(amount, float) else amount for part, amount in amounts.items()}
    row = insert(table).values(workspace_id=by.workspace, **{_subject(table).key: name}, **values)
    async with platform.database.transaction() as session:
        await session.exec(row.on_conflict_do_update(index_elements=["workspace_id", _subject(table)], set_=values))
        audit.record(session, by, "price.set", name, **amounts)
    await credits.let_runs_go_on(platform, by.workspace)


async def remove(database: Database, by: Caller, table: type[_Table], name: str) -> None:
    async with database.transaction() as session:
        if (row := await session.get(table, (by.workspace, name), with_for_update=True)) is None:
            raise NotFound("price for", name)
        await session.delete(row)
        audit.record(session, by, "price.removed", name)


def _subject(table: type[_Table]) -> Any:
    return Price.model if table is Price else BlockPrice.block


def _in_force(table: type[_Table], subject: Any, workspace: UUID) -> Any:
    tiered = select(Workspace.id).where(Workspace.id == workspace, col(Workspace.tier).is_not(None)).exists()
    operators = select(Workspace.id).where(Workspace.name == FIRST_WORKSPACE).scalar_subquery()
    own = select(subject).where(table.workspace_id == workspace).correlate(None)
    inherited = tiered & (col(table.workspace_id) == operators) & subject.not_in(own)
    return select(table).where((col(table.workspace_id) == workspace) | inherited)
