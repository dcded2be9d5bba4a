"""Whose a memory or a kept value is. A row's `holder` is a user's name, a graph's name, a run's id, or empty."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from sqlmodel import col

from perdure.blocks.storage import KeyScope
from perdure.errors import Invalid
from perdure.services import runs
from perdure.services.access import Caller
from perdure.services.platform import Platform
from perdure.store.database import Session, lock_name
from perdure.store.tables import KeptValue, Memory, Run

MAX_PAGE = 200


@dataclass(frozen=True)
class Place:
    workspace_id: UUID
    scope: str
    holder: str

    def of(self, table: type[Memory | KeptValue]) -> list[Any]:
        return [getattr(table, name) == value for name, value in vars(self).items()]

    async def lock(self, session: Session) -> None:
        name = f"kept/{self.workspace_id}/{self.scope}/{self.holder}"
        await lock_name(session, name)


async def place_of(platform: Platform, workspace: UUID, run_id: UUID, scope: KeyScope) -> Place:
    run = await runs.get(platform, workspace, run_id)
    holders = {"user": run.started_by, "graph": run.graph, "run": _first_try(run), "workspace": ""}
    return Place(workspace, scope, holders[scope])


def _first_try(run: Run) -> str:
    """A retry does not run its finished steps again, so it must find what they stored."""
    return str(run.lineage[-1] if run.lineage else run.id)


@dataclass(frozen=True)
class Choice:
    """What a person asks to see or clear. A graph or a run implies its scope."""

    scope: KeyScope | None = None
    graph: str | None = None
    run: UUID | None = None

    def scopes(self) -> set[str]:
        given = {self.scope, None if self.graph is None else "graph", self.run and "run"}
        return {scope for scope in given if scope}

    async def of(self, table: type[Memory | KeptValue], platform: Platform, caller: Caller) -> list[Any]:
        """Never another user's rows, whatever the caller's role."""
        if len(scopes := self.scopes()) > 1:
            raise Invalid(f"This names the scopes {' and '.join(sorted(scopes))}. Choose one.")
        theirs = (col(table.scope) != "user") | (col(table.holder) == caller.name)
        holder = _first_try(await runs.get(platform, caller.workspace, self.run)) if self.run else self.graph
        return [
            table.workspace_id == caller.workspace,
            theirs,
            *(table.scope == scope for scope in scopes),
            *([] if holder is None else [table.holder == holder]),
        ]

    def check_definite(self) -> None:
        if not self.scopes():
            raise Invalid("Say where to clear: give a scope, a graph or a run.")
