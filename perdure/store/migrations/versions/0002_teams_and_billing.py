"""Sign-in, scoped keys, kinds of credential, the audit log, tiers, and what each charge was for."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TIME = sa.DateTime(timezone=True)


def _add(table: str, name: str, kind: Any, existing: str | None = None) -> None:
    """With a value for the `existing` rows, the column is required. It stays the default, for older processes."""
    op.add_column(table, sa.Column(name, kind, nullable=existing is None, server_default=existing))


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *constraints, nullable=False, **options)


def upgrade() -> None:
    _people()
    _credentials()
    _money()


def _people() -> None:
    op.create_table(
        "tiers",
        _required("name", sa.String(), primary_key=True),
        _required("rate", sa.Numeric()),
        sa.Column("concurrent_runs", sa.Integer()),
        sa.Column("requests_per_minute", sa.Integer()),
    )
    op.execute("INSERT INTO tiers (name, rate) VALUES ('standard', 1)")
    op.add_column("workspaces", sa.Column("tier", sa.String(), sa.ForeignKey("tiers.name")))
    _add("users", "password", sa.String())
    op.add_column("users", sa.Column("identity", sa.String(), unique=True))
    _add("members", "signs_in", sa.Boolean(), "false")
    for name, existing in (("kind", "key"), ("name", ""), ("ending", ""), ("created_by", "")):
        _add("api_keys", name, sa.String(), existing)
    _add("api_keys", "scopes", sa.JSON())
    for name in ("expires_at", "revoked_at", "last_used_at"):
        _add("api_keys", name, _TIME)
    op.create_index("keys_by_user", "api_keys", ["user_id"])
    op.create_table(
        "invitations",
        _required("id", sa.Uuid(), primary_key=True),
        _required("workspace_id", sa.Uuid(), sa.ForeignKey("workspaces.id")),
        _required("name", sa.String()),
        sa.Column("role", sa.String()),
        _required("digest", sa.String(), unique=True),
        _required("invited_by", sa.String()),
        _required("created_at", _TIME),
        _required("expires_at", _TIME),
    )
    op.create_table(
        "audit",
        _required("id", sa.BigInteger(), primary_key=True),
        _required("workspace_id", sa.Uuid()),
        *(_required(name, sa.String()) for name in ("actor", "action", "subject")),
        _required("details", sa.JSON()),
        sa.Column("key", sa.Uuid()),
        sa.Column("address", sa.String()),
        _required("at", _TIME),
    )
    op.create_index("audit_in_order", "audit", ["workspace_id", "id"])
    op.execute(
        "CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit EXECUTE FUNCTION refuse_change()"
    )
    op.create_table(
        "throttles",
        _required("key", sa.String(), primary_key=True),
        _required("clear_at", _TIME),
        prefixes=["UNLOGGED"],
    )


def _credentials() -> None:
    for name, existing in (("holder", ""), ("kind", "api_key"), ("status", "ready")):
        _add("credentials", name, sa.String(), existing)
    _add("credentials", "oauth", sa.JSON())
    _add("credentials", "trusted", sa.Boolean(), "true")
    op.drop_constraint("credentials_workspace_id_name_key", "credentials")
    op.create_unique_constraint("credentials_by_name", "credentials", ["workspace_id", "name", "holder"])
    _add("runs", "personal", sa.JSON(), "[]")


def _money() -> None:
    op.create_table(
        "block_prices",
        _required("workspace_id", sa.Uuid(), sa.ForeignKey("workspaces.id"), primary_key=True),
        _required("block", sa.String(), primary_key=True),
        *(_required(name, sa.Numeric()) for name in ("run", "second", "byte")),
    )
    op.create_index("runs_live", "runs", ["workspace_id"], postgresql_where=sa.text("finished_at IS NULL"))
    _add("steps", "model", sa.String())
    _add("steps", "usage", sa.JSON())
    for name in ("block", "model"):
        _add("holds", name, sa.String())
    for name in ("graph", "block", "model", "note"):
        _add("ledger", name, sa.String())
    op.create_index("ledger_by_time", "ledger", ["workspace_id", "at"])
    # PostgreSQL cannot look into JSON that holds a NUL, so such a step's charges stay without a model.
    op.execute(
        r"""UPDATE steps SET model = inputs -> 'model' ->> 0
        WHERE block IN ('ai.generate', 'ai.extract') AND strpos(inputs::text, '\u0000') = 0"""
    )
    op.execute("ALTER TABLE ledger DISABLE TRIGGER append_only")
    op.execute("UPDATE ledger SET graph = runs.graph FROM runs WHERE runs.id = ledger.run_id")
    for table in ("holds", "ledger"):
        op.execute(
            f"""UPDATE {table} SET block = steps.block, model = steps.model
            FROM steps WHERE (steps.run_id, steps.id) = ({table}.run_id, {table}.step)"""
        )
    op.execute("ALTER TABLE ledger ENABLE TRIGGER append_only")
