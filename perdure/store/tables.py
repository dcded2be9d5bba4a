"""The schema. Every owned row has a workspace id, and amounts are integer millionths of a credit.

Users' values are `json` columns, not `jsonb`, which would reorder keys and refuse NUL characters.
"""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

from sqlalchemy import JSON, BigInteger, CheckConstraint, Index, LargeBinary, Numeric, UniqueConstraint, text
from sqlmodel import Field, SQLModel

from perdure.graph.values import Json


def now() -> datetime:
    return datetime.now(UTC)


def _json(**options: Any) -> Any:
    return Field(sa_type=JSON(none_as_null=True), nullable=options.get("default", ...) is None, **options)


def _amount(default: int | None = 0) -> Any:
    return Field(default=default, sa_type=BigInteger)


def _owner(**options: Any) -> Any:
    return Field(foreign_key="workspaces.id", **options)


def _run(**options: Any) -> Any:
    return Field(foreign_key="runs.id", ondelete="CASCADE", **options)


class Workspace(SQLModel, table=True):
    __tablename__ = "workspaces"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    name: str = Field(unique=True)
    created_at: datetime = Field(default_factory=now)


class User(SQLModel, table=True):
    __tablename__ = "users"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    name: str = Field(unique=True)
    created_at: datetime = Field(default_factory=now)


class Member(SQLModel, table=True):
    __tablename__ = "members"
    workspace_id: UUID = _owner(primary_key=True)
    user_id: UUID = Field(foreign_key="users.id", primary_key=True)
    role: str


class ApiKey(SQLModel, table=True):
    __tablename__ = "api_keys"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = _owner()
    user_id: UUID = Field(foreign_key="users.id")
    digest: str = Field(unique=True)
    from_settings: bool = False
    created_at: datetime = Field(default_factory=now)


class Graph(SQLModel, table=True):
    __tablename__ = "graphs"
    workspace_id: UUID = _owner(primary_key=True)
    name: str = Field(primary_key=True)
    version: int
    """The one that runs unless another is asked for: the last that was saved."""
    updated_at: datetime = Field(default_factory=now)


class GraphVersion(SQLModel, table=True):
    __tablename__ = "graph_versions"
    __table_args__ = (UniqueConstraint("workspace_id", "name", "digest"),)
    workspace_id: UUID = _owner(primary_key=True)
    name: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    digest: str
    document: Json = _json()
    created_at: datetime = Field(default_factory=now)


class Blob(SQLModel, table=True):
    """A compiled plan or a file, under the hash of its content."""

    __tablename__ = "blobs"
    workspace_id: UUID = _owner(primary_key=True)
    ref: str = Field(primary_key=True)
    content: bytes = Field(sa_type=LargeBinary)
    created_at: datetime = Field(default_factory=now)


class Run(SQLModel, table=True):
    """Whoever changes anything of a run locks this row first."""

    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("workspace_id", "idempotency_key"),
        Index("runs_by_time", "workspace_id", "created_at", "id"),
        Index("runs_unfinished", "created_at", postgresql_where=text("finished_at IS NULL")),
    )
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = _owner()
    graph: str
    version: int
    plan: str
    status: str = "queued"
    """queued, running, completed, failed or cancelled. Waiting and paused are told from the fields below."""
    parked: bool = False
    """The workflow has nothing to do until a wait ends."""
    paused: bool = False
    inputs: Json = _json()
    outputs: Json = _json(default=None)
    errors: Json = _json(default_factory=list)
    warnings: Json = _json(default_factory=list)
    skipped: Json = _json(default_factory=list)
    budget: int | None = _amount(None)
    cost: int = _amount()
    held: int = _amount()
    standing_approvals: Json = _json(default_factory=dict)
    idempotency_key: str | None = None
    request_digest: str | None = None
    retry_of: UUID | None = Field(default=None, foreign_key="runs.id", unique=True)
    lineage: Json = _json(default_factory=list)
    """The ids of the runs that this one retries, newest first."""
    redo: Json = _json(default_factory=dict)
    """For each step that a retry chose to run afresh: `since` which run, and `with` which inputs changed."""
    events: int = _amount()
    commands: int = 0
    bursts: int = 0
    started_by: str
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)
    finished_at: datetime | None = None


class Step(SQLModel, table=True):
    __tablename__ = "steps"
    __table_args__ = (
        Index("steps_in_order", "run_id", "position"),
        Index("steps_open", "run_id", "position", postgresql_where=text("finished_at IS NULL")),
        Index(
            "steps_by_input",
            "run_id",
            "fingerprint",
            "idempotency_key",
            postgresql_where=text("fingerprint IS NOT NULL"),
        ),
    )
    run_id: UUID = _run(primary_key=True)
    id: str = Field(primary_key=True)
    workspace_id: UUID
    position: int = _amount()
    scope: str = ""
    place: str = ""
    """What its scope is known by from one retry of its run to the next."""
    node: str
    block: str
    status: str = "running"
    reason: str | None = None
    """What it waits for."""
    since: datetime | None = None
    until: datetime | None = None
    attempts: int = 0
    failures: int = 0
    """Attempts that the block itself failed. Only these count against the node's retry policy."""
    interruptions: int = 0
    claim: str | None = None
    """The attempt that has begun and not yet reported."""
    maybe_done: bool = False
    """An attempt may have had its effect without saying so."""
    begun: bool = False
    """It has had its effect, or part of it, and polls for the rest."""
    effect: str = "pure"
    inputs: Json = _json(default=None)
    outputs: Json = _json(default=None)
    error: Json = _json(default=None)
    outcome: Json = _json(default=None)
    """What the workflow was last told, so that an activity that runs again tells it the same."""
    outcome_call: int = 0
    resolution: Json = _json(default=None)
    progress: Json = _json(default=None)
    labels: Json = _json(default=None)
    """For a fan-out in a retry: the label of every item that it has ever had."""
    cost: int = _amount()
    fingerprint: str | None = None
    """Of its scope, node and inputs: what a retried run finds it by."""
    idempotency_key: str | None = None
    """What it is known by from one retry of its run to the next."""
    reused_from: UUID | None = None
    burst: int | None = None
    started_at: datetime = Field(default_factory=now)
    finished_at: datetime | None = None


class Event(SQLModel, table=True):
    __tablename__ = "events"
    run_id: UUID = _run(primary_key=True)
    id: int = Field(primary_key=True, sa_type=BigInteger)
    workspace_id: UUID
    type: str
    step: str | None = None
    node: str | None = None
    data: Json = _json(default=None)
    at: datetime


class Burst(SQLModel, table=True):
    __tablename__ = "bursts"
    run_id: UUID = _run(primary_key=True)
    number: int = Field(primary_key=True)
    workspace_id: UUID
    digest: str
    reply: bytes = Field(sa_type=LargeBinary)


class Chunk(SQLModel, table=True):
    """Values of a run that travel by reference."""

    __tablename__ = "chunks"
    run_id: UUID = _run(primary_key=True)
    ref: str = Field(primary_key=True)
    workspace_id: UUID
    content: bytes = Field(sa_type=LargeBinary)


class Outbox(SQLModel, table=True):
    """What has been accepted and not yet handed to Temporal."""

    __tablename__ = "outbox"
    id: int | None = Field(default=None, primary_key=True, sa_type=BigInteger)
    run_id: UUID = _run(index=True)
    workspace_id: UUID
    kind: str
    body: Json = _json(default=None)
    created_at: datetime = Field(default_factory=now)


class Approval(SQLModel, table=True):
    __tablename__ = "approvals"
    __table_args__ = (
        UniqueConstraint("run_id", "step"),
        Index("approvals_by_time", "workspace_id", "status", "created_at", "id"),
    )
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = _owner()
    run_id: UUID = _run()
    step: str
    graph: str
    node: str
    guards: str | None = None
    """The block whose inputs it holds, if it comes from a node's `approval`."""
    terms: Json = _json()
    original: Json = _json()
    data: Json = _json()
    digest: str
    edited: bool = False
    status: str = "pending"
    votes: Json = _json(default_factory=list)
    decided_by: str | None = None
    decided_at: datetime | None = None
    expires_at: datetime | None = None
    remind_at: datetime | None = None
    created_at: datetime = Field(default_factory=now)


class Credential(SQLModel, table=True):
    """All of a credential but its secret."""

    __tablename__ = "credentials"
    __table_args__ = (UniqueConstraint("workspace_id", "name"),)
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    """Names its secret in Vault. Each change gets a new one, so a secret never meets another version's hosts."""
    workspace_id: UUID = _owner()
    name: str
    provider: str
    base_url: str | None = None
    hosts: Json = _json(default_factory=list)
    updated_at: datetime = Field(default_factory=now)


class Price(SQLModel, table=True):
    __tablename__ = "prices"
    workspace_id: UUID = _owner(primary_key=True)
    model: str = Field(primary_key=True)
    input: Decimal = Field(sa_type=Numeric)
    output: Decimal = Field(sa_type=Numeric)


class Account(SQLModel, table=True):
    """The sums of a workspace's ledger entries, kept in step with them."""

    __tablename__ = "accounts"
    __table_args__ = (CheckConstraint("held >= 0 AND spent >= 0 AND granted = available + held + spent", "balanced"),)
    workspace_id: UUID = _owner(primary_key=True)
    granted: int = _amount()
    available: int = _amount()
    held: int = _amount()
    spent: int = _amount()
    overage: int | None = _amount(None)
    """How far `available` may go below zero; None for no limit."""


class Hold(SQLModel, table=True):
    __tablename__ = "holds"
    __table_args__ = (Index("holds_open", "run_id", "step", postgresql_where=text("state = 'open'")),)
    key: str = Field(primary_key=True)
    workspace_id: UUID
    run_id: UUID
    step: str
    amount: int = _amount()
    state: str = "open"
    """open, estimated (settled in full for want of a result) or closed."""


class Entry(SQLModel, table=True):
    """One transfer between two of a workspace's accounts. A trigger refuses every change to a row."""

    __tablename__ = "ledger"
    __table_args__ = (
        UniqueConstraint("workspace_id", "key"),
        CheckConstraint("amount > 0", "positive"),
        Index("ledger_in_order", "workspace_id", "id"),
        Index("ledger_by_run", "run_id"),
    )
    id: int | None = Field(default=None, primary_key=True, sa_type=BigInteger)
    workspace_id: UUID
    key: str
    kind: str
    source: str
    target: str
    amount: int = _amount()
    estimated: bool = False
    run_id: UUID | None = None
    step: str | None = None
    at: datetime = Field(default_factory=now)
