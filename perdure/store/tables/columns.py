"""Kinds of column that several tables have."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import JSON, BigInteger
from sqlmodel import Field


def now() -> datetime:
    return datetime.now(UTC)


def json_column(**options: Any) -> Any:
    return Field(sa_type=JSON(none_as_null=True), nullable=options.get("default", ...) is None, **options)


def amount_column(default: int | None = 0) -> Any:
    return Field(default=default, sa_type=BigInteger)


def workspace_column(**options: Any) -> Any:
    return Field(foreign_key="workspaces.id", **options)


def run_column(**options: Any) -> Any:
    return Field(foreign_key="runs.id", ondelete="CASCADE", **options)
