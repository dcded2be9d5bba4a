"""Limits on the use of one credential, across all workers. A claimed attempt is what counts as a use in progress."""

from sqlalchemy import func
from sqlmodel import col, select

from perdure.errors import NotFound
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.credentials import stored
from perdure.store import throttles
from perdure.store.database import Database, Session, lock_name
from perdure.store.tables import Credential, Step


def key_of(row: Credential) -> str:
    """It outlasts a change of the secret."""
    return f"credential/{row.workspace_id}/{row.holder}/{row.name}"


async def put(database: Database, caller: Caller, name: str, reach: stored.Reach, limits: dict[str, int]) -> None:
    async with database.transaction() as session:
        await stored.lock(session, caller.workspace, name)
        if (row := await stored.find(session, caller.workspace, name, stored.holder_for(caller, reach))) is None:
            raise NotFound("credential", name)
        row.limits = limits or None
        audit.record(session, caller, "credential.limited", name, scope=reach, **limits)


async def admit(session: Session, row: Credential, step: Step) -> bool:
    """If true, the caller claims the step in this transaction, or calls `give_back`."""
    if most := row.limits.get("concurrency"):
        await lock_name(session, key_of(row))
        in_use = select(func.count()).where(Step.credential == key_of(row), col(Step.claim).is_not(None))
        if (await session.exec(in_use)).one() >= most:
            return False
        step.credential = key_of(row)
    return not ((rate := _rate(row)) and await throttles.take(session, rate))


async def give_back(session: Session, row: Credential) -> None:
    if rate := _rate(row):
        await throttles.give_back(session, rate)


def _rate(row: Credential) -> throttles.Limit | None:
    """Evenly spaced, since a burst would let twice the number into one minute."""
    count = row.limits.get("requests_per_minute")
    return throttles.Limit(key_of(row), 1, 60 / count) if count else None
