"""The schema. Every owned row has a workspace id, and amounts are integer millionths of a credit.

Users' values are `json` columns, not `jsonb`, which would reorder keys and refuse NUL characters.
"""

from perdure.store.tables.columns import now
from perdure.store.tables.money import Account, BlockPrice, Entry, Hold, Price
from perdure.store.tables.people import (
    ApiKey,
    AuditEntry,
    Credential,
    Invitation,
    Member,
    Throttle,
    Tier,
    User,
    Workspace,
)
from perdure.store.tables.runs import (
    Approval,
    Blob,
    Burst,
    Chunk,
    Event,
    Graph,
    GraphVersion,
    Outbox,
    Run,
    Step,
    Utterance,
)
from perdure.store.tables.storage import Content, FileQuota, FileUse, KeptValue, Memory, NamedFile, Receipt, Stray

__all__ = [
    "Account",
    "ApiKey",
    "Approval",
    "AuditEntry",
    "Blob",
    "BlockPrice",
    "Burst",
    "Chunk",
    "Content",
    "Credential",
    "Entry",
    "Event",
    "FileQuota",
    "FileUse",
    "Graph",
    "GraphVersion",
    "Hold",
    "Invitation",
    "KeptValue",
    "Member",
    "Memory",
    "NamedFile",
    "Outbox",
    "Price",
    "Receipt",
    "Run",
    "Step",
    "Stray",
    "Throttle",
    "Tier",
    "User",
    "Utterance",
    "Workspace",
    "now",
]
