"""Transcripts, dry runs, runs that runs start, fallbacks, and limits on credentials."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "transcripts",
        sa.Column("run_id", sa.Uuid(), sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("step", sa.String(), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("workspace_id", sa.Uuid(), nullable=False),
        sa.Column("turn", sa.Integer(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.Column("follows", sa.String(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
    )
    op.execute("CREATE TRIGGER append_only BEFORE UPDATE ON transcripts EXECUTE FUNCTION refuse_change()")
    for table, name, kind in (
        ("runs", "dry_run", sa.JSON()),
        ("runs", "estimate", sa.BigInteger()),
        ("runs", "scopes", sa.JSON()),
        ("runs", "family", sa.Uuid()),
        ("runs", "parent", sa.Uuid()),
        ("runs", "parent_step", sa.String()),
        ("steps", "estimate", sa.BigInteger()),
        ("steps", "credential", sa.String()),
        ("credentials", "limits", sa.JSON()),
    ):
        op.add_column(table, sa.Column(name, kind))
    for table, name in (("runs", "depth"), ("steps", "fallbacks")):
        op.add_column(table, sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
    op.create_index("runs_by_family", "runs", ["family"], postgresql_where=sa.text("family IS NOT NULL"))
    in_use = sa.text("claim IS NOT NULL AND credential IS NOT NULL")
    op.create_index("steps_by_credential", "steps", ["credential"], postgresql_where=in_use)
