"""Workspace files, memories, and values under keys."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import TSVECTOR

revision = "0004"
down_revision = "0003"

_TIME = sa.DateTime(timezone=True)


def _workspace(**options: Any) -> sa.Column[Any]:
    return sa.Column("workspace_id", sa.Uuid(), sa.ForeignKey("workspaces.id"), nullable=False, **options)


def _to_content(**options: Any) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["workspace_id", "ref"], ["contents.workspace_id", "contents.ref"], **options)


def upgrade() -> None:
    op.create_table(
        "contents",
        _workspace(primary_key=True),
        sa.Column("ref", sa.String(), primary_key=True),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("content", sa.LargeBinary()),
        sa.Column("location", sa.String()),
        sa.Column("attached_at", _TIME),
        sa.Column("dropped", sa.Boolean(), nullable=False),
    )
    op.create_index("contents_dropped", "contents", ["workspace_id"], postgresql_where=sa.text("dropped"))
    op.create_table(
        "files",
        sa.Column("workspace_id", sa.Uuid(), primary_key=True),
        sa.Column("path", sa.String(collation="C"), primary_key=True),
        sa.Column("ref", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("updated_by", sa.String(), nullable=False),
        sa.Column("updated_at", _TIME, nullable=False),
        _to_content(),
    )
    op.create_index("files_by_content", "files", ["workspace_id", "ref"])
    op.create_table(
        "file_uses",
        sa.Column("workspace_id", sa.Uuid(), primary_key=True),
        sa.Column("ref", sa.String(), primary_key=True),
        sa.Column("run_id", sa.Uuid(), primary_key=True),
        _to_content(ondelete="CASCADE"),
    )
    op.create_table(
        "file_quotas",
        _workspace(primary_key=True),
        sa.Column("size", sa.BigInteger()),
        sa.Column("count", sa.BigInteger()),
    )
    op.create_table(
        "strays",
        sa.Column("location", sa.String(), primary_key=True),
        sa.Column("workspace_id", sa.Uuid(), nullable=False),
        sa.Column("due", _TIME, nullable=False),
    )
    op.create_table(
        "receipts",
        sa.Column("workspace_id", sa.Uuid(), primary_key=True),
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("run_id", sa.Uuid(), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("answer", sa.JSON()),
    )
    op.create_table(
        "memories",
        sa.Column("id", sa.Uuid(), primary_key=True),
        _workspace(),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("holder", sa.String(), nullable=False),
        sa.Column("text", sa.JSON(), nullable=False),
        sa.Column("data", sa.JSON()),
        sa.Column("tags", sa.ARRAY(sa.String()), nullable=False),
        sa.Column("words", TSVECTOR(), nullable=False),
        sa.Column("model", sa.String()),
        sa.Column("embedding", sa.ARRAY(sa.REAL())),
        sa.Column("created_at", _TIME, nullable=False),
    )
    op.create_index("memories_in_order", "memories", ["workspace_id", "scope", "holder", "created_at", "id"])
    op.create_table(
        "kept_values",
        _workspace(primary_key=True),
        sa.Column("scope", sa.String(), primary_key=True),
        sa.Column("holder", sa.String(), primary_key=True),
        sa.Column("digest", sa.String(), primary_key=True),
        sa.Column("key", sa.JSON(), nullable=False),
        sa.Column("value", sa.JSON()),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", _TIME),
        sa.Column("updated_at", _TIME, nullable=False),
    )
    expiring = sa.text("expires_at IS NOT NULL")
    op.create_index("kept_values_expiring", "kept_values", ["expires_at"], postgresql_where=expiring)
    # Only a search by meaning needs pgvector, and it says so itself if this server lacks it or will not allow it.
    op.execute("DO $$ BEGIN CREATE EXTENSION IF NOT EXISTS vector; EXCEPTION WHEN OTHERS THEN NULL; END $$")
