"""A workspace's credit. On a tier, only operators can change it; otherwise the workspace's own owners can too."""

from dataclasses import replace
from uuid import UUID, uuid4

from sqlmodel import col, select

from perdure.engine.state import Reason
from perdure.errors import Conflict, Forbidden, Invalid, NoCredit, NotFound
from perdure.graph.values import digest
from perdure.services import audit, records
from perdure.services.access import Caller
from perdure.services.people import workspaces
from perdure.services.platform import Platform
from perdure.store import ledger
from perdure.store.database import Database, Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Account, Entry, Run, Step


async def books(database: Database, caller: Caller, name: str | None, *, changing: bool) -> Caller:
    """The caller, acting on the books of the named workspace or their own."""
    operator = caller.may("admin")
    async with database.transaction() as session:
        if name not in (None, caller.workspace_name):
            if not operator:
                raise NotFound("workspace", name)
            return replace(caller, workspace=(await workspaces.named(session, str(name))).id)
        if changing and not operator and await workspaces.tier_of(session, caller.workspace):
            raise Forbidden("This workspace is on a tier, so only an operator can change its credit and prices.")
    return caller


async def balance(platform: Platform, workspace: UUID) -> Account:
    async with platform.database.transaction() as session:
        return await ledger.account(session, workspace)


async def check_some_left(session: Session, workspace: UUID) -> None:
    """What is held counts as left, since most of it usually comes back."""
    sums = await ledger.account(session, workspace)
    if sums.overage is not None and sums.available + sums.held + sums.overage <= 0:
        raise NoCredit(
            "The workspace has no credit left, so nothing was started. "
            "Add some with `perdure credits grant CREDITS` or `perdure credits buy CREDITS`, or ask an operator."
        )


async def entries(platform: Platform, workspace: UUID, run: UUID | None, paging: Paging) -> Page[Entry]:
    query = select(Entry).where(Entry.workspace_id == workspace)
    async with platform.database.transaction() as session:
        return await page(session, query.where(Entry.run_id == run) if run else query, paging, Entry.id)


async def grant(platform: Platform, by: Caller, credits: float, key: str | None, note: str | None = None) -> None:
    async with platform.database.transaction() as session:
        if await ledger.grant(session, by.workspace, ledger.micros(credits), key or str(uuid4()), note):
            audit.record(session, by, "credits.granted", "", credits=credits, note=note)
    await let_runs_go_on(platform, by.workspace)


async def refund(
    platform: Platform,
    by: Caller,
    run: UUID,
    step: str | None,
    credits: float | None,
    key: str | None,
    note: str | None,
) -> None:
    """Gives back what an ended run or one of its steps cost, or part of that, taken from the last steps first."""
    key = digest([run.hex, step, credits, key or str(uuid4())])[:32]
    async with platform.journal(by.workspace, run) as journal:
        session = journal.session
        earlier = select(Entry.id).where(Entry.run_id == run, col(Entry.key).startswith(f"refund/{key}/"))
        if (await session.exec(earlier)).first():
            return
        if journal.run.finished_at is None:
            raise Conflict("The run has not ended. Wait for it, or cancel it first.")
        if step is not None and await journal.step(step) is None:
            raise NotFound("step", step)
        charged = select(Step).where(Step.run_id == run, Step.cost > 0, step is None or Step.id == step)
        steps = (await session.exec(charged.order_by(col(Step.position).desc()))).all()
        if not (most := sum(row.cost for row in steps)):
            raise Conflict("It cost nothing, or has been refunded already.")
        if (left := most if credits is None else ledger.micros(credits)) > most:
            raise Invalid(f"Only {most / ledger.MICROS:g} credits of its cost are left to refund.")
        audit.record(session, by, "credits.refunded", run, step=step, credits=left / ledger.MICROS, note=note)
        for row in steps:
            if part := min(left, row.cost):
                charge = ledger.Charge(f"{key}/{row.id}", row.id, row.block, row.model, note)
                await ledger.refund(session, journal.run, charge, part)
                left -= part
    await let_runs_go_on(platform, by.workspace)


async def set_overage(platform: Platform, by: Caller, credits: float | None) -> None:
    async with platform.database.transaction() as session:
        account = await ledger.account(session, by.workspace, lock=True)
        account.overage = None if credits is None else ledger.micros(credits)
        audit.record(session, by, "credits.overage-set", "", overage="unlimited" if credits is None else credits)
    await let_runs_go_on(platform, by.workspace)


async def let_runs_go_on(platform: Platform, workspace: UUID) -> None:
    unfinished = select(Run.id).where(Run.workspace_id == workspace, col(Run.finished_at).is_(None))
    short = select(Step.run_id).where(
        col(Step.run_id).in_(unfinished),
        col(Step.finished_at).is_(None),
        col(Step.reason).in_([Reason.CREDITS.value, Reason.BUDGET.value]),
    )
    async with platform.database.transaction() as session:
        runs = (await session.exec(short.distinct())).all()
    for run in runs:
        async with platform.journal(workspace, run) as journal:
            await records.wake_spenders(journal)
