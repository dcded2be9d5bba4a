"""The audit log. An entry is written in the transaction of what it tells of, so neither exists without the other."""

from uuid import UUID

from pydantic_core import to_jsonable_python
from sqlmodel import col, select

from perdure.services.access import Caller
from perdure.store.database import Database, Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import AuditEntry


def record(session: Session, by: Caller, action: str, subject: object, /, **details: object) -> None:
    session.add(
        AuditEntry(
            workspace_id=by.workspace,
            actor=by.name,
            action=action,
            subject=str(subject),
            details=to_jsonable_python({name: value for name, value in details.items() if value is not None}),
            key=by.key.id if by.key else None,
            address=by.address,
        )
    )


def on_behalf(workspace: UUID, name: str, address: str | None = None) -> Caller:
    """Who to record something under when no request of theirs is at hand. It may do nothing but read."""
    return Caller(workspace, name, "viewer", address=address)


async def listing(
    database: Database, workspace: UUID, action: str | None, actor: str | None, subject: str | None, paging: Paging
) -> Page[AuditEntry]:
    query = select(AuditEntry).where(AuditEntry.workspace_id == workspace)
    if action:
        its_kind = col(AuditEntry.action).startswith(f"{action}.", autoescape=True)
        query = query.where((col(AuditEntry.action) == action) | its_kind)
    query = query.where(AuditEntry.actor == actor) if actor else query
    query = query.where(AuditEntry.subject == subject) if subject else query
    async with database.transaction() as session:
        return await page(session, query, paging, AuditEntry.id, descending=True)
