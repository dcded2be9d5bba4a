"""Makes a step's change once, however often and however late the step is tried."""

from collections.abc import Awaitable, Callable
from uuid import UUID

from sqlalchemy.dialects.postgresql import insert

from perdure.graph.values import Json
from perdure.store.database import Database, Session
from perdure.store.tables import Receipt


async def once(
    database: Database, workspace: UUID, run: UUID, key: str, change: Callable[[Session], Awaitable[Json]]
) -> Json:
    """What `change` answered the first time. An attempt that races it waits at the insert."""
    async with database.transaction() as session:
        claim = insert(Receipt).values(workspace_id=workspace, key=key, run_id=run).on_conflict_do_nothing()
        first = (await session.exec(claim)).rowcount
        receipt = await session.get_one(Receipt, (workspace, key))
        if first:
            receipt.answer = await change(session)
        return receipt.answer
