"""Graphs, and the record of their runs."""

from datetime import datetime
from uuid import UUID, uuid4

from sqlalchemy import BigInteger, Index, LargeBinary, UniqueConstraint, text
from sqlmodel import Field, SQLModel

from perdure.graph.values import Json
from perdure.store.tables.columns import amount_column, json_column, now, run_column, workspace_column


class Graph(SQLModel, table=True):
    __tablename__ = "graphs"
    workspace_id: UUID = workspace_column(primary_key=True)
    name: str = Field(primary_key=True)
    version: int
    """The one that runs unless another is asked for: the last that was saved."""
    updated_at: datetime = Field(default_factory=now)


class GraphVersion(SQLModel, table=True):
    __tablename__ = "graph_versions"
    __table_args__ = (UniqueConstraint("workspace_id", "name", "digest"),)
    workspace_id: UUID = workspace_column(primary_key=True)
    name: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    digest: str
    document: Json = json_column()
    created_at: datetime = Field(default_factory=now)


class Blob(SQLModel, table=True):
    """A compiled plan or a file, under the hash of its content."""

    __tablename__ = "blobs"
    workspace_id: UUID = workspace_column(primary_key=True)
    ref: str = Field(primary_key=True)
    content: bytes = Field(sa_type=LargeBinary)
    created_at: datetime = Field(default_factory=now)


class Run(SQLModel, table=True):
    """Whoever changes anything of a run locks this row first."""

    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("workspace_id", "idempotency_key"),
        Index("runs_by_time", "workspace_id", "created_at", "id"),
        Index("runs_live", "workspace_id", postgresql_where=text("finished_at IS NULL")),
        Index("runs_unfinished", "created_at", postgresql_where=text("finished_at IS NULL")),
        Index("runs_by_family", "family", postgresql_where=text("family IS NOT NULL")),
    )
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = workspace_column()
    graph: str
    version: int
    plan: str
    status: str = "queued"
    """queued, running, completed, failed or cancelled. Waiting and paused are told from the fields below."""
    parked: bool = False
    """The workflow has nothing to do until a wait ends."""
    paused: bool = False
    inputs: Json = json_column()
    outputs: Json = json_column(default=None)
    errors: Json = json_column(default_factory=list)
    warnings: Json = json_column(default_factory=list)
    skipped: Json = json_column(default_factory=list)
    budget: int | None = amount_column(None)
    cost: int = amount_column()
    held: int = amount_column()
    personal: Json = json_column(default_factory=list)
    """The names for which it uses its starter's own credential, and not the workspace's."""
    standing_approvals: Json = json_column(default_factory=dict)
    idempotency_key: str | None = None
    request_digest: str | None = None
    retry_of: UUID | None = Field(default=None, foreign_key="runs.id", unique=True)
    lineage: Json = json_column(default_factory=list)
    """The ids of the runs that this one retries, newest first."""
    redo: Json = json_column(default_factory=dict)
    """For each step that a retry chose to run afresh: `since` which run, and `with` which inputs changed."""
    events: int = amount_column()
    commands: int = 0
    bursts: int = 0
    dry_run: Json = json_column(default=None)
    """For a dry run, `{imitate}`: the model that makes up results, if any."""
    estimate: int | None = amount_column(None)
    family: UUID | None = None
    """For a run that starts runs, and for those: the first of them, whose budget they all share."""
    parent: UUID | None = None
    parent_step: str | None = None
    depth: int = 0
    started_by: str
    scopes: Json = json_column(default=None)
    """Those of the key that started it."""
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)
    finished_at: datetime | None = None


class Step(SQLModel, table=True):
    __tablename__ = "steps"
    __table_args__ = (
        Index("steps_in_order", "run_id", "position"),
        Index("steps_open", "run_id", "position", postgresql_where=text("finished_at IS NULL")),
        Index(
            "steps_by_credential", "credential", postgresql_where=text("claim IS NOT NULL AND credential IS NOT NULL")
        ),
        Index(
            "steps_by_input",
            "run_id",
            "fingerprint",
            "idempotency_key",
            postgresql_where=text("fingerprint IS NOT NULL"),
        ),
    )
    run_id: UUID = run_column(primary_key=True)
    id: str = Field(primary_key=True)
    workspace_id: UUID
    position: int = amount_column()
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
    inputs: Json = json_column(default=None)
    outputs: Json = json_column(default=None)
    error: Json = json_column(default=None)
    outcome: Json = json_column(default=None)
    """What the workflow was last told, so that an activity that runs again tells it the same."""
    outcome_call: int = 0
    resolution: Json = json_column(default=None)
    progress: Json = json_column(default=None)
    labels: Json = json_column(default=None)
    """For a fan-out in a retry: the label of every item that it has ever had."""
    cost: int = amount_column()
    estimate: int | None = amount_column(None)
    """In a dry run: the most that it could have cost."""
    credential: str | None = None
    """The one that it uses, if that has a limit on concurrency."""
    fallbacks: int = 0
    """How many of its block's fallbacks it has turned to."""
    model: str | None = None
    usage: Json = json_column(default=None)
    """The tokens that its attempts used."""
    fingerprint: str | None = None
    """Of its scope, node and inputs: what a retried run finds it by."""
    idempotency_key: str | None = None
    """What it is known by from one retry of its run to the next."""
    reused_from: UUID | None = None
    burst: int | None = None
    started_at: datetime = Field(default_factory=now)
    finished_at: datetime | None = None


class Utterance(SQLModel, table=True):
    """One entry of an agent's transcript. A trigger refuses to change it."""

    __tablename__ = "transcripts"
    run_id: UUID = run_column(primary_key=True)
    step: str = Field(primary_key=True)
    position: int = Field(primary_key=True)
    workspace_id: UUID
    turn: int
    kind: str
    content: Json = json_column()
    follows: str
    """A digest of all the entries before it."""
    at: datetime = Field(default_factory=now)


class Event(SQLModel, table=True):
    __tablename__ = "events"
    run_id: UUID = run_column(primary_key=True)
    id: int = Field(primary_key=True, sa_type=BigInteger)
    workspace_id: UUID
    type: str
    step: str | None = None
    node: str | None = None
    data: Json = json_column(default=None)
    at: datetime


class Burst(SQLModel, table=True):
    __tablename__ = "bursts"
    run_id: UUID = run_column(primary_key=True)
    number: int = Field(primary_key=True)
    workspace_id: UUID
    digest: str
    reply: bytes = Field(sa_type=LargeBinary)


class Chunk(SQLModel, table=True):
    """Values of a run that travel by reference."""

    __tablename__ = "chunks"
    run_id: UUID = run_column(primary_key=True)
    ref: str = Field(primary_key=True)
    workspace_id: UUID
    content: bytes = Field(sa_type=LargeBinary)


class Outbox(SQLModel, table=True):
    """What has been accepted and not yet handed to Temporal."""

    __tablename__ = "outbox"
    id: int | None = Field(default=None, primary_key=True, sa_type=BigInteger)
    run_id: UUID = run_column(index=True)
    workspace_id: UUID
    kind: str
    body: Json = json_column(default=None)
    created_at: datetime = Field(default_factory=now)


class Approval(SQLModel, table=True):
    __tablename__ = "approvals"
    __table_args__ = (
        UniqueConstraint("run_id", "step"),
        Index("approvals_by_time", "workspace_id", "status", "created_at", "id"),
    )
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    workspace_id: UUID = workspace_column()
    run_id: UUID = run_column()
    step: str
    graph: str
    node: str
    guards: str | None = None
    """The block whose inputs it holds, if it comes from a node's `approval`."""
    terms: Json = json_column()
    original: Json = json_column()
    data: Json = json_column()
    digest: str
    edited: bool = False
    status: str = "pending"
    votes: Json = json_column(default_factory=list)
    decided_by: str | None = None
    decided_at: datetime | None = None
    expires_at: datetime | None = None
    remind_at: datetime | None = None
    created_at: datetime = Field(default_factory=now)
