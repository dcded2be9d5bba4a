"""Credentials: the secret in Vault, the rest in PostgreSQL. A secret leaves here only for an attempt of a step."""

from contextlib import suppress
from uuid import UUID

from sqlalchemy import func
from sqlmodel import select

from perdure.blocks import providers
from perdure.blocks.failures import BlockError
from perdure.blocks.providers import Provider
from perdure.errors import Invalid, NotFound, Problem, Unavailable
from perdure.graph.explain import listed, suggest
from perdure.graph.plan import Node, Plan
from perdure.services.platform import Platform
from perdure.store.database import Session
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Credential

_OPTIONS = {"base_url": " --base-url URL", "hosts": " --host HOST"}


async def put(platform: Platform, workspace: UUID, given: providers.Credential) -> Credential:
    known = platform.registry.providers
    if (provider := known.get(given.provider)) is None:
        raise Invalid(f'There is no provider "{given.provider}". {suggest(given.provider, sorted(known), "There are")}')
    if missing := [field for field in sorted(provider.needs) if not getattr(given, field)]:
        raise Invalid(f"A credential for {provider.name} needs {listed(missing)}: {command(given.name, provider)}")
    row = Credential(
        workspace_id=workspace,
        name=given.name,
        provider=given.provider,
        base_url=given.base_url,
        hosts=list(given.hosts),
    )
    await platform.vault.write(workspace, row.id, {"api_key": given.api_key})
    async with platform.database.transaction() as session:
        await session.exec(select(func.pg_advisory_xact_lock(func.hashtext(f"{workspace}/{given.name}"))))
        if old := await _find(session, workspace, given.name):
            await session.delete(old)
            await session.flush()
        session.add(row)
    if old:
        with suppress(Unavailable):  # The new one stands; the old secret is merely unreachable.
            await platform.vault.delete(workspace, old.id)
    return row


async def remove(platform: Platform, workspace: UUID, name: str) -> None:
    async with platform.database.transaction() as session:
        if (row := await _find(session, workspace, name)) is None:
            raise NotFound("credential", name)
        await platform.vault.delete(workspace, row.id)
        await session.delete(row)


async def listing(platform: Platform, workspace: UUID, paging: Paging) -> Page[Credential]:
    async with platform.database.transaction() as session:
        return await page(
            session, select(Credential).where(Credential.workspace_id == workspace), paging, Credential.name
        )


def needed(node: Node, provider: Provider | None) -> str | None:
    """The name of the credential that a node uses, if it uses one."""
    if provider is None or not provider.needs:
        return None
    return node.credential or (None if provider.only_if_named else provider.name)


def command(name: str, provider: Provider) -> str:
    options = "".join(option for field, option in _OPTIONS.items() if field in provider.needs)
    return (
        f"perdure credential set {name}" + (f" --provider {provider.name}" if name != provider.name else "") + options
    )


async def check_plan(platform: Platform, workspace: UUID, plan: Plan) -> None:
    """Refuses a run that would stop halfway for want of a credential."""
    wanted: dict[tuple[str, str], tuple[str, Provider]] = {}
    for graph in plan.graphs.values():
        for node_name, node in graph.nodes.items():
            for action in filter(None, (node, node.undo)):
                provider = platform.registry.blocks[action.block].provider_of(action.constants)
                if provider and (name := needed(action, provider)):
                    wanted.setdefault((name, provider.name), (node_name, provider))
    if not wanted:
        return
    problems = []
    async with platform.database.transaction() as session:
        for (name, _), (node_name, provider) in wanted.items():
            if fault := _fault(await _find(session, workspace, name), name, provider):
                problems.append(Problem("missing-credential", f"nodes.{node_name}", *fault))
    if problems:
        raise Invalid(
            " ".join(f"{p.message} {p.hint}." for p in problems), code="missing-credential", problems=problems
        )


async def for_step(platform: Platform, workspace: UUID, name: str, provider: Provider) -> providers.Credential:
    """Read afresh for each attempt, so that a change takes effect on runs that are waiting."""
    tried = None
    while True:
        async with platform.database.transaction() as session:
            row = await _find(session, workspace, name)
        fault = _fault(row, name, provider)
        if row is None or fault or row.id == tried:
            gone = (
                f'The secret of the credential "{name}" is gone from Vault.',
                f"Add it with: {command(name, provider)}",
            )
            raise BlockError(" ".join(fault or gone), code="missing-credential")
        if (secret := await platform.vault.read(workspace, row.id)) is not None:
            return providers.Credential(name, row.provider, secret.fields["api_key"], row.base_url, tuple(row.hosts))
        tried = row.id  # It may have been replaced between the two reads.


def _fault(row: Credential | None, name: str, provider: Provider) -> tuple[str, str] | None:
    """A message and a hint."""
    if row is None:
        return f'The credential "{name}" is not stored.', f"Add it with: {command(name, provider)}"
    if row.provider != provider.name:  # Or a graph could send one service's key to another.
        message = f'The credential "{name}" is for {row.provider}, but this node needs one for {provider.name}.'
        return message, f"Name another, and add it with: {command('NAME', provider)}"
    return None


async def _find(session: Session, workspace: UUID, name: str) -> Credential | None:
    return (
        await session.exec(select(Credential).where(Credential.workspace_id == workspace, Credential.name == name))
    ).first()
