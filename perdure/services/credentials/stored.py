"""Stores, lists and removes credentials. The workspace's are its owners' to change, and a user's own are theirs.

One that holds a command runs a program on the workers, so it is for operators alone to store, replace or remove.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias
from uuid import UUID

from sqlmodel import col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from perdure.blocks.providers import AnyKind, Provider
from perdure.errors import Forbidden, Invalid, NotFound, Unavailable
from perdure.graph.explain import listed, suggest
from perdure.graph.values import Json
from perdure.services import audit
from perdure.services.access import FIRST_WORKSPACE, Caller
from perdure.services.credentials.advice import command
from perdure.services.platform import Platform
from perdure.store.database import Session, lock_name
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Credential, Workspace

Reach: TypeAlias = Literal["workspace", "user"]
Status: TypeAlias = Literal["ready", "not_connected", "reconnect_needed"]

_FIELDS: dict[AnyKind, str] = {
    "api_key": "api_key",
    "password": "username and password",
    "headers": "headers",
    "oauth": "oauth",
    "command": "command",
}


@dataclass(frozen=True)
class Draft:
    provider: str
    kind: AnyKind
    secret: dict[str, Json] = field(repr=False)
    base_url: str | None = None
    hosts: Sequence[str] = ()
    oauth: dict[str, Json] | None = None


def holder_for(caller: Caller, reach: Reach) -> str:
    if reach == "workspace" and not caller.has_role("owner"):
        raise Forbidden(
            'Only an owner can change the workspace\'s credentials. For your own, add --personal, or the scope "user".'
        )
    return caller.name if reach == "user" else ""


def _guard_command(caller: Caller, kind: str) -> None:
    if kind == "command":
        try:
            caller.require("admin")
        except Forbidden as refusal:
            raise Forbidden(f"A credential with a command runs a program on the workers. {refusal.message}") from None


async def lock(session: Session, workspace: UUID, name: str) -> None:
    await lock_name(session, f"{workspace}/{name}")


async def find(session: Session, workspace: UUID, name: str, holder: str) -> Credential | None:
    mine = (Credential.workspace_id == workspace, Credential.name == name, Credential.holder == holder)
    return (await session.exec(select(Credential).where(*mine))).first()


async def put(platform: Platform, caller: Caller, name: str, reach: Reach, draft: Draft) -> Credential:
    _guard_command(caller, draft.kind)
    holder, provider = holder_for(caller, reach), _checked(platform, name, draft)
    row = Credential(
        workspace_id=caller.workspace,
        name=name,
        holder=holder,
        provider=provider.name,
        kind=draft.kind,
        status="not_connected" if draft.oauth and not draft.secret["refresh_token"] else "ready",
        base_url=draft.base_url,
        hosts=list(draft.hosts),
        oauth=draft.oauth and _oauth_terms(provider, draft.oauth),
        trusted=await _is_trusted(platform, caller),
    )
    await platform.vault.write(caller.workspace, row.id, draft.secret)
    try:
        old = await _replace(platform, caller, row, reach)
    except Forbidden:
        await discard_secret(platform, row)
        raise
    if old:
        await discard_secret(platform, old)
    return row


async def _is_trusted(platform: Platform, caller: Caller) -> bool:
    """A workspace on a tier is a tenant's, who must not reach the installation's own network."""
    async with platform.database.transaction() as session:
        workspace = await session.get_one(Workspace, caller.workspace)
    return caller.has_role("owner") and (workspace.tier is None or workspace.name == FIRST_WORKSPACE)


async def _replace(platform: Platform, caller: Caller, row: Credential, reach: Reach) -> Credential | None:
    name = row.name
    async with platform.database.transaction() as session:
        await lock(session, caller.workspace, name)
        if old := await find(session, caller.workspace, name, row.holder):
            _guard_command(caller, old.kind)
            row.limits = old.limits
            await session.delete(old)
            await session.flush()
        session.add(row)
        told = row.model_dump(include={"provider", "kind", "base_url", "hosts"})
        audit.record(session, caller, "credential.replaced" if old else "credential.added", name, scope=reach, **told)
    return old


async def remove(platform: Platform, caller: Caller, name: str, reach: Reach) -> None:
    holder = holder_for(caller, reach)
    async with platform.database.transaction() as session:
        await lock(session, caller.workspace, name)
        if (row := await find(session, caller.workspace, name, holder)) is None:
            raise NotFound("credential", name)
        _guard_command(caller, row.kind)
        await platform.vault.delete(caller.workspace, row.id)
        await session.delete(row)
        audit.record(session, caller, "credential.removed", name, scope=reach)


async def drop_all_of(session: Session, workspace: UUID, holder: str) -> Sequence[Credential]:
    """The caller discards their secrets once this has committed."""
    theirs = (col(Credential.workspace_id) == workspace, col(Credential.holder) == holder)
    return (await session.exec(delete(Credential).where(*theirs).returning(Credential))).scalars().all()


async def discard_secret(platform: Platform, row: Credential) -> None:
    with suppress(Unavailable):  # Without its row, a secret that stays behind is merely unreachable.
        await platform.vault.delete(row.workspace_id, row.id)


def visible_to(workspace: UUID, user: str) -> SelectOfScalar[Credential]:
    return select(Credential).where(Credential.workspace_id == workspace, col(Credential.holder).in_(["", user]))


async def listing(platform: Platform, caller: Caller, paging: Paging) -> Page[Credential]:
    async with platform.database.transaction() as session:
        return await page(
            session, visible_to(caller.workspace, caller.name), paging, Credential.name, Credential.holder
        )


def _checked(platform: Platform, name: str, draft: Draft) -> Provider:
    known = platform.registry.providers
    if (provider := known.get(draft.provider)) is None:
        raise Invalid(f'There is no provider "{draft.provider}". {suggest(draft.provider, sorted(known), "There are")}')
    if not provider.needs:
        raise Invalid(f"The blocks of {provider.name} need no credential.")
    takes = listed((_FIELDS[kind] for kind in provider.kinds), "or")
    if draft.kind == "command" and draft.kind in provider.kinds:
        if draft.base_url or draft.hosts:
            raise Invalid("A credential names its server by a command or by base_url, and not by both.")
        return provider
    has = {"secret": draft.oauth or any(draft.secret.values()), "base_url": draft.base_url, "hosts": draft.hosts}
    if missing := [takes if need == "secret" else need for need in sorted(provider.needs) if not has[need]]:
        wanted = listed(missing) + " or command" * ("command" in provider.kinds)
        raise Invalid(f"A credential for {provider.name} needs {wanted}: {command(name, provider)}")
    if draft.kind not in provider.kinds:
        raise Invalid(f"A credential for {provider.name} takes {takes}, and not {_FIELDS[draft.kind]}.")
    return provider


def _oauth_terms(provider: Provider, given: dict[str, Json]) -> dict[str, Json]:
    terms = (asdict(provider.oauth) if provider.oauth else {"scopes": []}) | given
    if missing := [name for name in ("authorize_url", "token_url") if name not in terms]:
        raise Invalid(f"{provider.name} does not know the service's OAuth addresses, so give {listed(missing)}.")
    return terms | {"scopes": list(terms["scopes"])}
