"""Tiers: a rate on all prices, and limits on a workspace's runs and requests."""

from uuid import UUID

from sqlalchemy import func
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.errors import Conflict, NotFound, TooMany
from perdure.graph.explain import listed
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.people import workspaces
from perdure.store.database import Database, Session, lock_name
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Run, Tier, Workspace


async def put(database: Database, caller: Caller, tier: Tier) -> None:
    terms = tier.model_dump(exclude={"name"})
    row = insert(Tier).values(name=tier.name, **terms)
    async with database.transaction() as session:
        await session.exec(row.on_conflict_do_update(index_elements=["name"], set_=terms))
        audit.record(session, caller, "tier.set", tier.name, **terms)


async def remove(database: Database, caller: Caller, name: str) -> None:
    async with database.transaction() as session:
        if (tier := await session.get(Tier, name, with_for_update=True)) is None:
            raise NotFound("tier", name)
        if users := (await session.exec(select(Workspace.name).where(Workspace.tier == name))).all():
            raise Conflict(f"The tier is in use. First move {listed(users)} to another.")
        await session.delete(tier)
        audit.record(session, caller, "tier.removed", name)


async def listing(database: Database, paging: Paging) -> Page[Tier]:
    async with database.transaction() as session:
        return await page(session, select(Tier), paging, Tier.name)


async def of(database: Database, workspace: UUID) -> Tier | None:
    async with database.transaction() as session:
        return await workspaces.tier_of(session, workspace)


async def check_room(session: Session, workspace: UUID, family: UUID | None) -> None:
    """Keeps others from asking until this transaction has added its run. Runs that only wait take no room, and
    neither does the first of a run's own family, which is about to."""
    if (tier := await workspaces.tier_of(session, workspace)) and (most := tier.concurrent_runs):
        await lock_name(session, f"room/{workspace}")
        at_work = (
            Run.workspace_id == workspace,
            col(Run.finished_at).is_(None),
            ~col(Run.parked),
            ~col(Run.paused),
            family is None or Run.id != family,
        )
        if (await session.exec(select(func.count()).where(*at_work))).one() >= most:
            message = f"The workspace's tier allows {most:,} runs at once. Start this one when another has ended."
            raise TooMany(message, code="too-many-runs")
