"""Saves and finds graphs. A version never changes, and the same content always has the same version."""

import asyncio
from dataclasses import dataclass
from uuid import UUID

from sqlalchemy import func
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.errors import NotFound, Problem
from perdure.graph.reading import read
from perdure.graph.values import digest
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.platform import Platform
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Graph, GraphVersion, now


@dataclass(frozen=True)
class Saved:
    name: str
    version: int
    warnings: list[Problem]


async def save(platform: Platform, caller: Caller, file: bytes) -> Saved:
    workspace, document = caller.workspace, await asyncio.to_thread(read, file)
    compiled = await platform.plans.compile(document)
    await platform.plans.link(workspace, compiled)
    name, content = compiled.graph.name, digest(document.data)
    mine = (GraphVersion.workspace_id == workspace, GraphVersion.name == name)
    async with platform.database.transaction() as session:
        new = insert(Graph).values(workspace_id=workspace, name=name, version=1, updated_at=now())
        created = (await session.exec(new.on_conflict_do_nothing().returning(col(Graph.name)))).first()
        graph = await session.get_one(Graph, (workspace, name), with_for_update=True)
        version = (
            await session.exec(select(GraphVersion.version).where(*mine, GraphVersion.digest == content))
        ).first()
        if version is None:
            version = ((await session.exec(select(func.max(GraphVersion.version)).where(*mine))).one() or 0) + 1
            session.add(
                GraphVersion(workspace_id=workspace, name=name, version=version, digest=content, document=document.data)
            )
        if created or graph.version != version:
            graph.version, graph.updated_at = version, now()
            audit.record(session, caller, "graph.saved", name, version=version)
    return Saved(name, version, compiled.warnings)


async def version_of(platform: Platform, workspace: UUID, name: str, version: int | None) -> int:
    """The version asked for, if it exists, or else the one last saved."""
    query = select(Graph.version).where(Graph.workspace_id == workspace, Graph.name == name)
    if version is not None:
        query = select(GraphVersion.version).where(
            GraphVersion.workspace_id == workspace, GraphVersion.name == name, GraphVersion.version == version
        )
    async with platform.database.transaction() as session:
        if (found := (await session.exec(query)).first()) is None:
            raise NotFound("graph", name if version is None else f"{name}@{version}")
    return found


async def get(platform: Platform, workspace: UUID, name: str, version: int | None) -> GraphVersion:
    version = await version_of(platform, workspace, name, version)
    async with platform.database.transaction() as session:
        return await session.get_one(GraphVersion, (workspace, name, version))


async def listing(platform: Platform, workspace: UUID, paging: Paging) -> Page[Graph]:
    async with platform.database.transaction() as session:
        return await page(session, select(Graph).where(Graph.workspace_id == workspace), paging, Graph.name)
