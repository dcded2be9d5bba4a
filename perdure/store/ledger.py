"""The credit ledger: append-only, double-entry, in integer millionths of a credit.

Credit moves between four accounts of a workspace: granted > available > held > spent. A paid attempt first holds
its upper bound, then settles or releases it. Each of these has a unique key, so repeating one changes nothing.
The caller holds the run's lock; the account's is taken after it.
"""

from decimal import ROUND_CEILING, Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from sqlmodel import col, select

from perdure.errors import Conflict
from perdure.store.database import Session
from perdure.store.tables import Account, Entry, Hold, Run, Step

MICROS = 1_000_000


def micros(credits: float | Decimal) -> int:
    """Rounded up, so that nothing that costs something is free."""
    return int((Decimal(str(credits)) * MICROS).to_integral_value(ROUND_CEILING))


class Refusal(Enum):
    BUDGET = "budget"
    CREDITS = "credits"
    BUSY = "busy"
    """It would fit if the other open holds came to nothing."""


async def account(session: Session, workspace: UUID, *, lock: bool = False) -> Account:
    query = select(Account).where(Account.workspace_id == workspace)
    return (await session.exec(query.with_for_update(key_share=True) if lock else query)).one()


async def grant(session: Session, workspace: UUID, amount: int, key: str) -> None:
    sums = await account(session, workspace, lock=True)
    query = select(Entry.amount).where(Entry.workspace_id == workspace, Entry.key == f"grant/{key}")
    if (earlier := (await session.exec(query)).first()) is None:
        sums.granted += amount
        sums.available += amount
        fields: dict[str, Any] = {"kind": "grant", "source": "granted", "target": "available", "amount": amount}
        session.add(Entry(workspace_id=workspace, key=f"grant/{key}", **fields))
    elif earlier != amount:
        raise Conflict("This Idempotency-Key was used for a grant of another amount.")


async def hold(session: Session, run: Run, step: str, key: str, amount: int) -> Refusal | None:
    """Sets `amount` aside, unless that would pass the run's budget or the workspace's credit."""
    if await session.get(Hold, key):
        return None
    if run.budget is not None and run.cost + amount > run.budget:
        return Refusal.BUDGET
    sums = await account(session, run.workspace_id, lock=True)
    room = None if sums.overage is None else sums.available + sums.overage
    if room is not None and amount > room + sums.held:
        return Refusal.CREDITS
    if (room is not None and amount > room) or (run.budget is not None and run.cost + run.held + amount > run.budget):
        return Refusal.BUSY
    session.add(held := Hold(key=key, workspace_id=run.workspace_id, run_id=run.id, step=step, amount=amount))
    await _move(session, sums, run, held, "hold", "available", "held", amount)
    return None


async def settle(session: Session, run: Run, step: str, key: str, cost: int | None) -> None:
    """Charges what an attempt cost, and frees the rest of its hold.

    None stands for a cost that is unknown: the whole hold is charged, marked as estimated, and a later call with
    the real cost corrects it. A cost above the hold has been incurred all the same, so it is charged too.
    """
    held = await session.get(Hold, key)
    if held is None and cost:
        session.add(held := Hold(key=key, workspace_id=run.workspace_id, run_id=run.id, step=step, amount=0))
    if held is None or held.state == "closed" or (held.state == "estimated" and cost is None):
        return
    sums = await account(session, run.workspace_id, lock=True)
    covered = held.amount if cost is None else min(cost, held.amount)
    if held.state == "open":
        await _move(session, sums, run, held, "settle", "held", "spent", covered, estimated=cost is None)
        await _move(session, sums, run, held, "release", "held", "available", held.amount - covered)
    else:
        await _move(session, sums, run, held, "correction", "spent", "available", held.amount - covered)
    await _move(session, sums, run, held, "overrun", "available", "spent", (cost or covered) - covered)
    held.state = "estimated" if cost is None else "closed"


async def release(session: Session, run: Run, step: str, key: str) -> None:
    """Frees the hold of an attempt that cost nothing."""
    await settle(session, run, step, key, 0)


async def settle_orphans(session: Session, run: Run, step: str | None = None) -> None:
    """Settles in full the holds of attempts that will never report: one step's, or the whole run's."""
    if run.held:
        query = select(Hold).where(Hold.run_id == run.id, Hold.state == "open")
        for held in (await session.exec(query if step is None else query.where(col(Hold.step) == step))).all():
            await settle(session, run, held.step, held.key, None)


async def _move(
    session: Session,
    sums: Account,
    run: Run,
    held: Hold,
    kind: str,
    source: str,
    target: str,
    amount: int,
    *,
    estimated: bool = False,
) -> None:
    if not amount:
        return
    step = await session.get(Step, (run.id, held.step)) if "spent" in (source, target) else None
    for name, change in ((source, -amount), (target, amount)):
        setattr(sums, name, getattr(sums, name) + change)
        if name == "held":
            run.held += change
        elif name == "spent":
            run.cost += change
            if step:
                step.cost += change
    transfer: dict[str, Any] = {
        "kind": kind,
        "source": source,
        "target": target,
        "amount": amount,
        "estimated": estimated,
    }
    session.add(
        Entry(workspace_id=run.workspace_id, key=f"{kind}/{held.key}", run_id=run.id, step=held.step, **transfer)
    )
