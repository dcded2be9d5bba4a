"""OAuth 2 credentials: connecting one by the code flow with PKCE, and keeping its access token fresh.

A refresh token may be good for one use, so only one worker refreshes: the one that writes its mark beside the
token, by Vault's check-and-set. The others watch, and take over only if the same mark outlasts any request.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias
from uuid import UUID

import httpx2
from sqlmodel import col, update

from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.network import Traffic, status_failure
from perdure.blocks.secrets import Redactor
from perdure.errors import Invalid, NotFound, Unavailable
from perdure.graph.values import Json
from perdure.services import access, audit
from perdure.services.access import Caller
from perdure.services.credentials import advice, stored
from perdure.services.platform import Platform
from perdure.store.tables import Credential, now
from perdure.store.vault import Secret

REQUEST_SECONDS = 15
TAKE_OVER_SECONDS = 20
CONNECT_SECONDS = 900
EARLY_SECONDS = 60

Fields: TypeAlias = dict[str, Json]

_REVOKED = ("invalid_grant", "bad_refresh_token", "invalid_refresh_token")
_PASSING = ("server_error", "temporarily_unavailable", "slow_down")
_NO_TOKENS: Fields = {"access_token": None, "refresh_token": None, "fresh_until": None, "expires_at": None}
_refreshes: dict[UUID, asyncio.Task[str | None]] = {}


class _Revoked(BlockError):
    pass


async def begin(platform: Platform, caller: Caller, name: str, reach: stored.Reach, redirect_uri: str) -> str:
    """The address at which a person grants access. What is stored keeps working until they have."""
    async with platform.database.transaction() as session:
        if (row := await stored.find(session, caller.workspace, name, stored.holder_for(caller, reach))) is None:
            raise NotFound("credential", name)
    if row.kind != "oauth":
        raise Invalid(f'The credential "{name}" does not use OAuth, so there is nothing to connect.')
    state, verifier = f"{row.id}.{access.new_token()}", access.new_token()
    pending = {"state": access.digest(state), "verifier": verifier, "redirect_uri": redirect_uri, "by": caller.name}
    if not await _change(platform, row, lambda _: {"pending": pending | {"until": time.time() + CONNECT_SECONDS}}):
        raise NotFound("secret in Vault for the credential", name)
    async with _client(platform, row, {}) as client:
        terms = {"redirect_uri": redirect_uri, "scope": " ".join(row.oauth["scopes"])}
        return str(client.create_authorization_url(row.oauth["authorize_url"], state, verifier, **terms)[0])


async def finish(platform: Platform, state: str, code: str, address: str | None) -> Credential:
    """The state is the only proof that the browser brings, and works once."""

    def take(fields: Fields) -> Fields | None:
        pending = fields.get("pending")
        mine = pending and pending["until"] > time.time() and pending["state"] == access.digest(state)
        return {"pending": None} if mine else None

    row = None
    with suppress(ValueError):
        row_id = UUID(state.partition(".")[0])
        async with platform.database.transaction() as session:
            row = await session.get(Credential, row_id)
    if row is None or (before := await _change(platform, row, take)) is None:
        raise Invalid("This link has been used or has expired. Start again with `perdure credential connect`.")
    pending = before["pending"]
    grant = {"code": code, "code_verifier": pending["verifier"], "redirect_uri": pending["redirect_uri"]}
    try:
        tokens = await _request(platform, row, before, "authorization_code", grant)
    except BlockError as error:
        raise Invalid(f"{error.message} Start again with `perdure credential connect`.") from None
    await _change(platform, row, lambda _: _NO_TOKENS | tokens | {"refreshing": None})
    await _note(platform, row, "ready", audit.on_behalf(row.workspace_id, pending["by"], address), "connected")
    return row


async def access_token(platform: Platform, row: Credential, secret: Secret) -> str | None:
    """None if the secret has been deleted meanwhile."""
    if _good(secret.fields, "fresh_until"):
        return str(secret.fields["access_token"])
    if row.id not in _refreshes:  # In a task of its own, so that no step's cancel can lose the new tokens.
        _refreshes[row.id] = task = asyncio.create_task(_refreshed(platform, row, secret.fields.get("access_token")))
        task.add_done_callback(lambda _: _refreshes.pop(row.id))
    try:
        return await asyncio.shield(_refreshes[row.id])
    except TryAgain:
        if _good(secret.fields, "expires_at"):
            return str(secret.fields["access_token"])
        raise


async def distrust(platform: Platform, row: Credential, token: str) -> None:
    """A service has refused a token before its time, so the next step is to refresh it."""
    stale = {"fresh_until": 0, "expires_at": 0}
    with suppress(Unavailable):
        await _change(
            platform, row, lambda f: stale if f.get("access_token") == token and f["expires_at"] != 0 else None
        )


def _good(fields: Fields, limit: str) -> bool:
    return bool(fields.get("access_token")) and (fields[limit] is None or fields[limit] > time.time())


async def _refreshed(platform: Platform, row: Credential, stale: str | None) -> str | None:
    watched, since = None, 0.0
    while secret := await platform.vault.read(row.workspace_id, row.id):
        fields, mark = secret.fields, secret.fields.get("refreshing")
        if _good(fields, "fresh_until" if fields.get("access_token") == stale else "expires_at"):
            return str(fields["access_token"])
        if not fields["refresh_token"]:
            return await _without_refresh(platform, row, fields)
        if watched and not mark:
            message = f'Another worker could not refresh the token of the credential "{row.name}".'
            raise TryAgain(message, code="token-refresh")
        if mark != watched:
            watched, since = mark, time.monotonic()
        if mark and time.monotonic() - since < TAKE_OVER_SECONDS:
            await asyncio.sleep(0.05)
        elif await platform.vault.write(
            row.workspace_id, row.id, mine := fields | {"refreshing": secrets.token_hex(8)}, secret.version
        ):
            if token := await _refresh(platform, row, mine):
                return token
            watched = None
    return None


async def _refresh(platform: Platform, row: Credential, fields: Fields) -> str | None:
    tokens: Fields = {}
    try:
        tokens = await _request(platform, row, fields, "refresh_token", {"refresh_token": fields["refresh_token"]})
    except _Revoked:
        tokens = _NO_TOKENS
    finally:

        def keep(now: Fields) -> Fields | None:
            """Unless someone has connected it anew."""
            return tokens | {"refreshing": None} if now["refresh_token"] == fields["refresh_token"] else None

        while True:  # These may be the only tokens that still work, so they wait in memory for Vault.
            with suppress(Unavailable):
                await _change(platform, row, keep)
                break
            await asyncio.sleep(0.25)
    if tokens["access_token"]:
        await _note(platform, row, "ready", audit.on_behalf(row.workspace_id, ""), "refreshed")
    return tokens["access_token"] and str(tokens["access_token"])


async def _without_refresh(platform: Platform, row: Credential, fields: Fields) -> str:
    if _good(fields, "expires_at"):
        return str(fields["access_token"])
    if row.status == "ready":
        await _note(platform, row, "reconnect_needed", audit.on_behalf(row.workspace_id, ""), "disconnected")
    fault = advice.disconnected(row)
    raise BlockError(f"{fault.message} {fault.hint}", code=fault.code)


async def _change(platform: Platform, row: Credential, changes: Callable[[Fields], Fields | None]) -> Fields | None:
    """Changes fields of the secret without losing anyone else's change. Gives them as they were, if it wrote."""
    while (secret := await platform.vault.read(row.workspace_id, row.id)) and (new := changes(secret.fields)):
        if await platform.vault.write(row.workspace_id, row.id, secret.fields | new, secret.version):
            return secret.fields
    return None


async def _note(platform: Platform, row: Credential, status: stored.Status, by: Caller, what: str) -> None:
    changed = update(Credential).where(col(Credential.id) == row.id).values(status=status)
    if what == "connected":
        changed = changed.values(updated_at=now())
    elif what == "disconnected":  # Once, and not if it has been connected since it was read.
        changed = changed.where(col(Credential.status) != status, col(Credential.updated_at) == row.updated_at)
    async with platform.database.transaction() as session:
        if (await session.exec(changed.returning(col(Credential.id)))).first():
            audit.record(session, by, f"credential.{what}", row.name, holder=row.holder or None)


def _client(platform: Platform, row: Credential, fields: Fields) -> Any:
    from authlib.integrations.httpx_client import AsyncOAuth2Client

    secret = fields.get("client_secret")
    return AsyncOAuth2Client(
        row.oauth["client_id"],
        secret,
        token_endpoint_auth_method=f"client_secret_{row.oauth['client_auth']}" if secret else "none",
        code_challenge_method="S256",
        transport=platform.network.transport(Traffic(fresh=True), row.oauth["token_url"] if row.trusted else None),
        timeout=None,
        trust_env=False,
    )


async def _request(platform: Platform, row: Credential, fields: Fields, grant_type: str, grant: Fields) -> Fields:
    """Asks the token endpoint. Nothing of its answer but an error's code gets into a message."""
    from authlib.integrations.base_client import OAuthError

    def limited(response: httpx2.Response) -> httpx2.Response:
        return response.raise_for_status() if response.status_code == 429 else response

    lead, asked = f'The token endpoint of the credential "{row.name}"', time.time()
    try:
        async with asyncio.timeout(REQUEST_SECONDS), _client(platform, row, fields) as client:
            client.register_compliance_hook("access_token_response", limited)
            answer = await client.fetch_token(row.oauth["token_url"], grant_type=grant_type, **grant)
        token, life = answer["access_token"], None if answer.get("expires_in") is None else float(answer["expires_in"])
        if not re.fullmatch(r"[\x21-\x7e]+", token) or not (life is None or 0 <= life < 10**12):
            raise ValueError
    except OAuthError as error:
        hide = Redactor(*filter(None, (fields["client_secret"], fields["refresh_token"], fields.get("access_token"))))
        code = hide(error.error) if re.fullmatch(r"\w{1,40}", str(error.error)) else "an error"
        kind = _Revoked if code in _REVOKED else TryAgain if code in _PASSING else BlockError
        raise kind(f"{lead} answered {code}.", code="token-refresh") from None
    except httpx2.HTTPStatusError as error:
        message, sorted_ = f"{lead} answered {error.response.status_code}.", status_failure(error.response, "")
        if isinstance(sorted_, TryAgain):
            raise TryAgain(message, code="token-refresh", after=sorted_.after) from None
        raise BlockError(message, code="token-refresh") from None
    except (httpx2.HTTPError, TimeoutError):
        raise TryAgain(f"{lead} could not be reached, or did not answer.", code="token-refresh") from None
    except (ValueError, TypeError, KeyError):
        raise TryAgain(f"{lead} answered without a token.", code="token-refresh") from None
    return {
        "access_token": token,
        "refresh_token": str(answer.get("refresh_token") or grant.get("refresh_token") or "") or None,
        "fresh_until": life and asked + life - min(EARLY_SECONDS, life / 2),
        "expires_at": life and asked + life,
    }
