"""Rate limits that hold across processes: so many in a period, all at once or spread out."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import func
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, delete, select, update

from perdure.store.database import Session
from perdure.store.tables import Throttle

_NOW = func.clock_timestamp()


@dataclass(frozen=True)
class Limit:
    key: str
    count: int
    seconds: float

    @property
    def spacing(self) -> timedelta:
        return timedelta(microseconds=int(self.seconds * 10**6 / self.count))


async def take(session: Session, limit: Limit) -> float:
    """Counts one use and gives 0 or, if the limit is reached, counts none and gives the seconds until it is not."""
    period = timedelta(seconds=limit.seconds)
    then = func.greatest(Throttle.clear_at, _NOW) + limit.spacing
    first = insert(Throttle).values(key=limit.key, clear_at=_NOW + limit.spacing)
    taken = first.on_conflict_do_update(index_elements=["key"], set_={"clear_at": then}, where=then <= _NOW + period)
    if (await session.exec(taken.returning(col(Throttle.key)))).first():
        return 0
    ahead: timedelta = (await session.exec(select(then - _NOW).where(Throttle.key == limit.key))).one()
    return max((ahead - period).total_seconds(), 0.001)


async def give_back(session: Session, limit: Limit) -> None:
    earlier = col(Throttle.clear_at) - limit.spacing
    await session.exec(update(Throttle).where(col(Throttle.key) == limit.key).values(clear_at=earlier))


async def forget_old(session: Session) -> None:
    old = select(Throttle.key).where(Throttle.clear_at < _NOW).with_for_update(skip_locked=True)
    await session.exec(delete(Throttle).where(col(Throttle.key).in_(old)))
