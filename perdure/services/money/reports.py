"""What was spent, read from the ledger: summed by subject, or line by line as a statement."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal, TypeAlias
from uuid import UUID

from sqlalchemy import String, case, cast, func
from sqlmodel import col, select

from perdure.blocks.cells import as_text
from perdure.store.database import Database
from perdure.store.ledger import MICROS
from perdure.store.tables import Entry

Grouping: TypeAlias = Literal["graph", "model", "block", "run", "day"]

_GROUPS: dict[Grouping, Any] = {
    "graph": Entry.graph,
    "model": Entry.model,
    "block": Entry.block,
    "run": cast(col(Entry.run_id), String),
    "day": func.to_char(func.timezone("UTC", Entry.at), "YYYY-MM-DD"),
}
_SPENT = case((col(Entry.target) == "spent", Entry.amount), (col(Entry.source) == "spent", -Entry.amount), else_=0)
_GRANTED = case((col(Entry.source) == "granted", Entry.amount), else_=0)
_CHANGES_SPEND = (col(Entry.target) == "spent") | (col(Entry.source) == "spent")
_HEADER = "time (UTC),kind,credits in,credits out,balance,estimated,graph,run,step,block,model,note,entry"
_BATCH = 2000


@dataclass(frozen=True)
class Period:
    since: datetime | None
    until: datetime | None

    def covers(self) -> list[Any]:
        return [self.since is None or Entry.at >= self.since, self.until is None or Entry.at < self.until]


async def usage(
    database: Database, workspace: UUID, by: Grouping, period: Period, limit: int
) -> list[tuple[str | None, int, int]]:
    """For each subject, the dearest first or else the latest day: what was spent on it, and in how many runs."""
    subject, spent = _GROUPS[by].label("subject"), func.sum(_SPENT)
    query = select(subject, spent, func.count(col(Entry.run_id).distinct()))
    query = query.where(Entry.workspace_id == workspace, _CHANGES_SPEND, *period.covers()).group_by(subject)
    query = query.order_by(subject.desc()) if by == "day" else query.order_by(spent.desc(), subject)
    async with database.transaction() as session:
        return [(name, int(cost), runs) for name, cost, runs in await session.exec(query.limit(limit))]


async def statement(database: Database, workspace: UUID, period: Period) -> AsyncIterator[str]:
    """CSV of all that changed the balance. Holds are left out: its balance is grants less spending."""
    mine = (Entry.workspace_id == workspace, _CHANGES_SPEND | (col(Entry.source) == "granted"))
    balance = last = 0
    if period.since:
        before = select(func.coalesce(func.sum(_GRANTED - _SPENT), 0)).where(*mine, Entry.at < period.since)
        async with database.transaction() as session:
            balance = int((await session.exec(before)).one())
    yield f"\ufeff{_HEADER}\r\n"  # Without the mark, Excel takes UTF-8 for a Windows encoding.
    while True:
        query = select(Entry).where(*mine, *period.covers(), col(Entry.id) > last).order_by(col(Entry.id))
        async with database.transaction() as session:
            batch = (await session.exec(query.limit(_BATCH))).all()
        if not batch:
            return
        rows = []
        for entry in batch:
            adds = entry.target == "available"
            balance, last = balance + (entry.amount if adds else -entry.amount), entry.id or 0
            amounts = (_credits(entry.amount), "") if adds else ("", _credits(entry.amount))
            texts = (entry.graph, entry.run_id, entry.step, entry.block, entry.model, entry.note)
            figures = [f"{entry.at.astimezone(UTC):%Y-%m-%d %H:%M:%S}", entry.kind, *amounts, _credits(balance)]
            rows.append([*figures, "yes" * entry.estimated, *(as_text(str(text or "")) for text in texts), str(last)])
        yield _lines(rows)


def _credits(amount: int) -> str:
    return f"{Decimal(amount) / MICROS:f}"


def _lines(rows: Iterable[list[str]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()
