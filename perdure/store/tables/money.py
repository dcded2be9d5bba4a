"""Prices and the ledger."""

from datetime import datetime
from decimal import Decimal
from uuid import UUID

from sqlalchemy import BigInteger, CheckConstraint, Index, Numeric, UniqueConstraint, text
from sqlmodel import Field, SQLModel

from perdure.store.tables.columns import amount_column, now, workspace_column


class Price(SQLModel, table=True):
    __tablename__ = "prices"
    workspace_id: UUID = workspace_column(primary_key=True)
    model: str = Field(primary_key=True)
    input: Decimal = Field(sa_type=Numeric)
    output: Decimal = Field(sa_type=Numeric)
    cache_read: Decimal | None = Field(default=None, sa_type=Numeric)
    cache_write: Decimal | None = Field(default=None, sa_type=Numeric)
    context_window: int | None = None
    max_output: int | None = None


class BlockPrice(SQLModel, table=True):
    """In credits."""

    __tablename__ = "block_prices"
    workspace_id: UUID = workspace_column(primary_key=True)
    block: str = Field(primary_key=True)
    run: Decimal = Field(sa_type=Numeric)
    second: Decimal = Field(sa_type=Numeric)
    byte: Decimal = Field(sa_type=Numeric)


class Account(SQLModel, table=True):
    """The sums of a workspace's ledger entries, kept in step with them."""

    __tablename__ = "accounts"
    __table_args__ = (CheckConstraint("held >= 0 AND spent >= 0 AND granted = available + held + spent", "balanced"),)
    workspace_id: UUID = workspace_column(primary_key=True)
    granted: int = amount_column()
    available: int = amount_column()
    held: int = amount_column()
    spent: int = amount_column()
    overage: int | None = amount_column(None)
    """How far `available` may go below zero; None for no limit."""


class Hold(SQLModel, table=True):
    __tablename__ = "holds"
    __table_args__ = (Index("holds_open", "run_id", "step", postgresql_where=text("state = 'open'")),)
    key: str = Field(primary_key=True)
    workspace_id: UUID
    run_id: UUID
    step: str
    amount: int = amount_column()
    block: str | None = None
    model: str | None = None
    state: str = "open"
    """open, estimated (settled in full for want of a result) or closed."""


class Entry(SQLModel, table=True):
    """One transfer between two of a workspace's accounts. A trigger refuses every change to a row."""

    __tablename__ = "ledger"
    __table_args__ = (
        UniqueConstraint("workspace_id", "key"),
        CheckConstraint("amount > 0", "positive"),
        Index("ledger_in_order", "workspace_id", "id"),
        Index("ledger_by_time", "workspace_id", "at"),
        Index("ledger_by_run", "run_id"),
    )
    id: int | None = Field(default=None, primary_key=True, sa_type=BigInteger)
    workspace_id: UUID
    key: str
    kind: str
    source: str
    target: str
    amount: int = amount_column()
    estimated: bool = False
    run_id: UUID | None = None
    step: str | None = None
    graph: str | None = None
    block: str | None = None
    model: str | None = None
    note: str | None = None
    at: datetime = Field(default_factory=now)
