"""Plans, kept under the hash of their content. So are the files of runs from before schema 0004."""

import hashlib
from uuid import UUID

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import select

from perdure.store.database import Session
from perdure.store.tables import Blob, now


async def put(session: Session, workspace: UUID, content: bytes) -> str:
    ref = hashlib.sha256(content).hexdigest()
    row = insert(Blob).values(workspace_id=workspace, ref=ref, content=content, created_at=now())
    await session.exec(row.on_conflict_do_nothing())
    return ref


async def get(session: Session, workspace: UUID, ref: str) -> bytes | None:
    if not ref.isalnum():
        return None
    return (await session.exec(select(Blob.content).where(Blob.workspace_id == workspace, Blob.ref == ref))).first()
