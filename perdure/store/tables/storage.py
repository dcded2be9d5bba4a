"""What outlasts a step: files, memories and values under keys."""

from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from sqlalchemy import ARRAY, REAL, BigInteger, ForeignKeyConstraint, Index, LargeBinary, String, text
from sqlalchemy.dialects.postgresql import TSVECTOR
from sqlmodel import Field, SQLModel

from perdure.graph.values import Json
from perdure.store.tables.columns import amount_column, json_column, now, run_column, workspace_column

_TO_CONTENT = (["workspace_id", "ref"], ["contents.workspace_id", "contents.ref"])
_BYTEWISE: Any = String(collation="C")
_VECTOR: Any = ARRAY(REAL)
_TEXTS: Any = ARRAY(String)


class Content(SQLModel, table=True):
    """The bytes of a file, under their hash. They stay while a path, a run's record or an unfinished run needs them."""

    __tablename__ = "contents"
    __table_args__ = (Index("contents_dropped", "workspace_id", postgresql_where=text("dropped")),)
    workspace_id: UUID = workspace_column(primary_key=True)
    ref: str = Field(primary_key=True)
    size: int = amount_column()
    content: bytes | None = Field(default=None, sa_type=LargeBinary)
    location: str | None = None
    """`bucket/key`, if the bytes are in S3."""
    attached_at: datetime | None = None
    """When a run last stored it without a path. Such content stays until it is pruned."""
    dropped: bool = False
    """Something has let go of it, so it may be garbage."""


class NamedFile(SQLModel, table=True):
    __tablename__ = "files"
    __table_args__ = (ForeignKeyConstraint(*_TO_CONTENT), Index("files_by_content", "workspace_id", "ref"))
    workspace_id: UUID = Field(primary_key=True)
    path: str = Field(primary_key=True, sa_type=_BYTEWISE)
    ref: str
    size: int = amount_column()
    updated_by: str
    updated_at: datetime = Field(default_factory=now)


class FileUse(SQLModel, table=True):
    """A run has been handed a reference, which must work until the run ends."""

    __tablename__ = "file_uses"
    __table_args__ = (ForeignKeyConstraint(*_TO_CONTENT, ondelete="CASCADE"),)
    workspace_id: UUID = Field(primary_key=True)
    ref: str = Field(primary_key=True)
    run_id: UUID = Field(primary_key=True)


class FileQuota(SQLModel, table=True):
    __tablename__ = "file_quotas"
    workspace_id: UUID = workspace_column(primary_key=True)
    size: int | None = amount_column(None)
    count: int | None = amount_column(None)


class Stray(SQLModel, table=True):
    """An object in S3 that no content owns: not yet, or no longer. From `due` on it can only be deleted."""

    __tablename__ = "strays"
    location: str = Field(primary_key=True)
    workspace_id: UUID
    due: datetime


class Receipt(SQLModel, table=True):
    """What a step's change answered. It commits with the change, which is therefore made once."""

    __tablename__ = "receipts"
    workspace_id: UUID = Field(primary_key=True)
    key: str = Field(primary_key=True)
    run_id: UUID = run_column()
    answer: Json = json_column(default=None)


class Memory(SQLModel, table=True):
    __tablename__ = "memories"
    __table_args__ = (Index("memories_in_order", "workspace_id", "scope", "holder", "created_at", "id"),)
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = workspace_column()
    scope: str
    holder: str
    text: Json = json_column()
    data: Json = json_column(default=None)
    tags: list[str] = Field(sa_type=_TEXTS)
    words: str = Field(sa_type=TSVECTOR)
    model: str | None = None
    embedding: list[float] | None = Field(default=None, sa_type=_VECTOR)
    """An array, which pgvector reads as a vector, so that the schema is the same without the extension."""
    created_at: datetime = Field(default_factory=now)


class KeptValue(SQLModel, table=True):
    __tablename__ = "kept_values"
    __table_args__ = (Index("kept_values_expiring", "expires_at", postgresql_where=text("expires_at IS NOT NULL")),)
    workspace_id: UUID = workspace_column(primary_key=True)
    scope: str = Field(primary_key=True)
    holder: str = Field(primary_key=True)
    digest: str = Field(primary_key=True)
    """Of the key, which may be too long for an index, or hold a NUL."""
    key: Json = json_column()
    value: Json = json_column(default=None)
    size: int = Field(sa_type=BigInteger)
    expires_at: datetime | None = None
    updated_at: datetime = Field(default_factory=now)
