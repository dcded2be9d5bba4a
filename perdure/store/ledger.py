"""The credit ledger: append-only, double-entry, in integer millionths of a credit.

Credit moves between four accounts of a workspace: granted > available > held > spent. A paid attempt first holds
its upper bound, then settles or releases it. Each of these has a unique key, so repeating one changes nothing.
The caller holds the run's lock; the account's is taken after it.

Every paid step passes here twice, so each passage is one read and one write, in plain SQL.
"""

from collections import Counter
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from enum import Enum
from typing import NamedTuple
from uuid import UUID

from sqlalchemy import func
from sqlmodel import col, select, update

from perdure.errors import Conflict, Invalid
from perdure.store.database import Session, driver_of
from perdure.store.tables import Account, Entry, Hold, Run, Step

MICROS = 1_000_000
MOST_AT_ONCE = 10**9 * MICROS
MOST_GRANTED = 10**12 * MICROS

_READ = """
SELECT available, held, granted, overage, amount, state
FROM accounts LEFT JOIN holds ON key = $2 WHERE accounts.workspace_id = $1 FOR NO KEY UPDATE OF accounts
"""
_WRITE = """
WITH entries AS (
    INSERT INTO ledger (workspace_id, key, run_id, step, graph, block, model, note, at,
        kind, source, target, amount, estimated)
    SELECT $1, kind || '/' || $2::text, $3::uuid, $4::text, $5, $6::text, $7::text, $8, clock_timestamp(), moves.*
    FROM unnest($9::text[], $10::text[], $11::text[], $12::bigint[], $13::boolean[])
        AS moves (kind, source, target, amount, estimated)
), hold AS (
    INSERT INTO holds (workspace_id, key, run_id, step, block, model, amount, state)
    SELECT $1, $2, $3, $4, $6, $7, $14::bigint, $15::text WHERE $15::text IS NOT NULL
    ON CONFLICT (key) DO UPDATE SET state = excluded.state
)
UPDATE accounts SET granted = granted - $16, available = available + $17, held = held + $18, spent = spent + $19
WHERE workspace_id = $1
"""


def micros(credits: float | Decimal) -> int:
    """Rounded up, so that nothing that costs something is free."""
    return int((Decimal(str(credits)) * MICROS).to_integral_value(ROUND_CEILING))


class Refusal(Enum):
    BUDGET = "budget"
    CREDITS = "credits"
    BUSY = "busy"
    """It would fit if the other open holds came to nothing."""


@dataclass(frozen=True)
class Charge:
    """What one attempt is held and charged under."""

    key: str
    step: str | None = None
    block: str | None = None
    model: str | None = None
    note: str | None = None


class _Sums(NamedTuple):
    available: int
    held: int
    granted: int
    overage: int | None
    amount: int | None
    state: str | None


class _Move(NamedTuple):
    kind: str
    source: str
    target: str
    amount: int
    estimated: bool = False


async def account(session: Session, workspace: UUID, *, lock: bool = False) -> Account:
    query = select(Account).where(Account.workspace_id == workspace).execution_options(populate_existing=True)
    return (await session.exec(query.with_for_update(key_share=True) if lock else query)).one()


async def grant(session: Session, workspace: UUID, amount: int, key: str, note: str | None = None) -> bool:
    """False if it has been made already."""
    sums = await _read(session, workspace, "")
    query = select(Entry.amount).where(Entry.workspace_id == workspace, Entry.key == f"grant/{key}")
    if (earlier := (await session.exec(query)).first()) is not None:
        if earlier != amount:
            raise Conflict("This Idempotency-Key was used for a grant of another amount.")
        return False
    if sums.granted + amount > MOST_GRANTED:
        raise Invalid(f"A workspace can be granted at most {MOST_GRANTED // MICROS:,} credits in all.")
    await _write(session, workspace, None, Charge(key, note=note), [_Move("grant", "granted", "available", amount)])
    return True


async def hold(
    session: Session, run: Run, charge: Charge, amount: int, kept: int = 0, kept_above: int = 0
) -> Refusal | None:
    """Sets `amount` aside, unless that would pass the workspace's credit, or the run's budget less what is `kept`."""
    sums = await _read(session, run.workspace_id, charge.key)
    if sums.state:
        return None
    budgets = [] if run.budget is None else [(run.budget - kept - run.cost, run.held)]
    if run.family:
        shared, cost, held = await family_sums(session, run)
        budgets += [] if shared is None else [(shared - kept - kept_above - cost, held)]
    room = None if sums.overage is None else sums.available + sums.overage
    if any(amount > left for left, _ in budgets):
        return Refusal.BUDGET
    if room is not None and amount > room + sums.held:
        return Refusal.CREDITS
    if (room is not None and amount > room) or any(held + amount > left for left, held in budgets):
        return Refusal.BUSY
    await _write(session, run.workspace_id, run, charge, [_Move("hold", "available", "held", amount)], amount, "open")
    return None


async def family_sums(session: Session, run: Run) -> tuple[int | None, int, int]:
    """The budget that a run shares with others, and what they have all spent and hold. Under the account's lock,
    these are exact."""
    budget = func.max(Run.budget).filter(col(Run.id) == run.family)
    query = select(budget, func.sum(Run.cost), func.sum(Run.held)).where(Run.family == run.family)
    shared, cost, held = (await session.exec(query)).one()
    return shared, int(cost), int(held)


async def settle(session: Session, run: Run, charge: Charge, cost: int | None) -> None:
    """Charges what an attempt cost, and frees the rest of its hold.

    None stands for a cost that is unknown: the whole hold is charged, marked as estimated, and a later call with
    the real cost corrects it. A cost above the hold has been incurred all the same, so it is charged too.
    """
    found = await _read(session, run.workspace_id, charge.key)
    state, held = found.state or ("open" if cost else "closed"), found.amount or 0
    if state == "closed" or (state == "estimated" and cost is None):
        return
    covered = held if cost is None else min(cost, held)
    if state == "open":
        moves = [
            _Move("settle", "held", "spent", covered, estimated=cost is None),
            _Move("release", "held", "available", held - covered),
        ]
    else:
        moves = [_Move("correction", "spent", "available", held - covered)]
    moves.append(_Move("overrun", "available", "spent", min(cost or covered, MOST_AT_ONCE) - covered))
    await _write(session, run.workspace_id, run, charge, moves, held, "estimated" if cost is None else "closed")


async def release(session: Session, run: Run, charge: Charge) -> None:
    """Frees the hold of an attempt that cost nothing."""
    await settle(session, run, charge, 0)


async def settle_orphans(session: Session, run: Run, step: str | None = None) -> None:
    """Settles in full the holds of attempts that will never report: one step's, or the whole run's."""
    if run.held:
        query = select(Hold.key, Hold.step, Hold.block, Hold.model).where(Hold.run_id == run.id, Hold.state == "open")
        for orphan in (await session.exec(query if step is None else query.where(col(Hold.step) == step))).all():
            await settle(session, run, Charge(*orphan), None)


async def refund(session: Session, run: Run, charge: Charge, amount: int) -> None:
    """Gives back what a step was charged, or part of it. A late result then no longer corrects its estimates."""
    await _read(session, run.workspace_id, "")
    estimates = (col(Hold.run_id) == run.id, col(Hold.step) == charge.step, col(Hold.state) == "estimated")
    await session.exec(update(Hold).where(*estimates).values(state="closed"))
    await _write(session, run.workspace_id, run, charge, [_Move("refund", "spent", "available", amount)])


async def _read(session: Session, workspace: UUID, key: str) -> _Sums:
    """Locks the account, and gives its sums with the hold that has this key, if there is one."""
    [found] = await (await driver_of(session)).fetch(_READ, workspace, key)
    return _Sums(*found)


async def _write(
    session: Session,
    workspace: UUID,
    run: Run | None,
    charge: Charge,
    moves: list[_Move],
    held: int = 0,
    state: str | None = None,
) -> None:
    """Adds the entries, keeps every sum in step with them and, given a state, stores the hold."""
    moves = [move for move in moves if move.amount]
    change: Counter[str] = Counter()
    for move in moves:
        change[move.source] -= move.amount
        change[move.target] += move.amount
    values = (
        *(workspace, charge.key, run and run.id, charge.step, run and run.graph, charge.block, charge.model),
        charge.note,
        *([move[field] for move in moves] for field in range(len(_Move._fields))),
        *(held, state),
        *(change[name] for name in ("granted", "available", "held", "spent")),
    )
    await (await driver_of(session)).execute(_WRITE, *values)
    if run:
        step = await session.get(Step, (run.id, charge.step)) if change["spent"] else None
        run.held += change["held"]
        run.cost += change["spent"]
        if step:
            step.cost += change["spent"]
