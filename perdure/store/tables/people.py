"""Who may do what, with which credentials, and what they did."""

from datetime import datetime
from decimal import Decimal
from uuid import UUID, uuid4

from sqlalchemy import BigInteger, Index, Numeric, UniqueConstraint
from sqlmodel import Field, SQLModel

from perdure.graph.values import Json
from perdure.store.tables.columns import json_column, now, workspace_column


class Tier(SQLModel, table=True):
    __tablename__ = "tiers"
    name: str = Field(primary_key=True)
    rate: Decimal = Field(default=Decimal(1), sa_type=Numeric)
    """What every price is multiplied by."""
    concurrent_runs: int | None = None
    requests_per_minute: int | None = None


class Workspace(SQLModel, table=True):
    __tablename__ = "workspaces"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    name: str = Field(unique=True)
    tier: str | None = Field(default=None, foreign_key="tiers.name")
    """With a tier, operators keep its books. Without, its own owners do."""
    created_at: datetime = Field(default_factory=now)


class User(SQLModel, table=True):
    __tablename__ = "users"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    name: str = Field(unique=True)
    password: str | None = Field(default=None, repr=False)
    """Its argon2 hash."""
    identity: str | None = Field(default=None, unique=True)
    """The OIDC issuer and subject that they sign in as."""
    created_at: datetime = Field(default_factory=now)


class Member(SQLModel, table=True):
    __tablename__ = "members"
    workspace_id: UUID = workspace_column(primary_key=True)
    user_id: UUID = Field(foreign_key="users.id", primary_key=True)
    role: str
    signs_in: bool = False
    """They accepted an invitation. Any owner can add any name, so a name alone must not open this to a browser."""


class ApiKey(SQLModel, table=True):
    __tablename__ = "api_keys"
    __table_args__ = (Index("keys_by_user", "user_id"),)
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = workspace_column()
    user_id: UUID = Field(foreign_key="users.id")
    digest: str = Field(unique=True)
    kind: str = "key"
    """key, session (a browser's cookie) or link (to be exchanged once for a session)."""
    name: str = ""
    ending: str = ""
    scopes: Json = json_column(default=None)
    """None for all that the user's role allows."""
    from_settings: bool = False
    created_by: str = ""
    created_at: datetime = Field(default_factory=now)
    expires_at: datetime | None = None
    revoked_at: datetime | None = None
    last_used_at: datetime | None = None


class Invitation(SQLModel, table=True):
    __tablename__ = "invitations"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = workspace_column()
    name: str
    role: str | None
    """None for one that admits nobody, and lets a user choose a new password."""
    digest: str = Field(unique=True)
    invited_by: str
    created_at: datetime = Field(default_factory=now)
    expires_at: datetime


class Credential(SQLModel, table=True):
    """All of a credential but its secret."""

    __tablename__ = "credentials"
    __table_args__ = (UniqueConstraint("workspace_id", "name", "holder", name="credentials_by_name"),)
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    """Names its secret in Vault. Each change gets a new one, so a secret never meets another version's hosts."""
    workspace_id: UUID = workspace_column()
    name: str
    holder: str = ""
    """The user whose runs alone may use it; empty for the workspace's."""
    provider: str
    kind: str = "api_key"
    status: str = "ready"
    base_url: str | None = None
    hosts: Json = json_column(default_factory=list)
    oauth: Json = json_column(default=None)
    trusted: bool = True
    """An owner gave its addresses, so they may be private ones."""
    limits: Json = json_column(default=None)
    """`concurrency` and `requests_per_minute`."""
    updated_at: datetime = Field(default_factory=now)


class AuditEntry(SQLModel, table=True):
    """A trigger refuses every change to a row."""

    __tablename__ = "audit"
    __table_args__ = (Index("audit_in_order", "workspace_id", "id"),)
    id: int | None = Field(default=None, primary_key=True, sa_type=BigInteger)
    workspace_id: UUID
    actor: str
    action: str
    subject: str
    details: Json = json_column(default_factory=dict)
    key: UUID | None = None
    address: str | None = None
    at: datetime = Field(default_factory=now)


class Throttle(SQLModel, table=True):
    """Unlogged: a crash of PostgreSQL forgets it, and a request need not wait for the disk."""

    __tablename__ = "throttles"
    __table_args__ = ({"prefixes": ["UNLOGGED"]},)
    key: str = Field(primary_key=True)
    clear_at: datetime
    """When all that has been taken under this key will have been made up for."""
