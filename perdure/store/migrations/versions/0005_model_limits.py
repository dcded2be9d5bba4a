"""Prices of cached tokens, and a model's limits, beside its price."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for name in ("cache_read", "cache_write"):
        op.add_column("prices", sa.Column(name, sa.Numeric()))
    for name in ("context_window", "max_output"):
        op.add_column("prices", sa.Column(name, sa.Integer()))
