"""Single sign-on by OpenID Connect's code flow, with PKCE. The provider says who someone is, and admits nobody:
that takes an invitation. A user is known by issuer and subject, since an e-mail address can change hands."""

import logging
import secrets
from dataclasses import dataclass
from typing import Any

import httpx2
from sqlalchemy import func
from sqlmodel import col, select

from perdure.errors import Forbidden, Unauthorized, Unavailable
from perdure.graph.values import Json
from perdure.services import access, audit
from perdure.services.people import invitations, members, sessions
from perdure.settings import Oidc
from perdure.store.database import Database, Session, lock_name
from perdure.store.tables import Invitation, User, Workspace, now

_SIGNED_WITH = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512"]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flow:
    """What the browser that begins a sign-in keeps, so that only it can finish that sign-in."""

    state: str
    nonce: str
    verifier: str
    invitation: str


def _client(settings: Oidc, redirect_uri: str) -> Any:
    from authlib.integrations.httpx_client import AsyncOAuth2Client

    return AsyncOAuth2Client(
        settings.client_id,
        settings.client_secret,
        scope="openid email",
        redirect_uri=redirect_uri,
        code_challenge_method="S256",
        timeout=10,
    )


async def _get(client: Any, url: str) -> Json:
    return (await client.request("GET", url, withhold_token=True)).raise_for_status().json()


async def _discover(client: Any, settings: Oidc) -> dict[str, Json]:
    try:
        found = await _get(client, f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration")
        needed = [found[key] for key in ("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri")]
        if needed[0].rstrip("/") != settings.issuer.rstrip("/"):
            raise ValueError(f"it calls itself {found['issuer']}")
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError, AttributeError) as error:
        _log.warning("The OIDC issuer %s cannot be used: %r", settings.issuer, error)
        raise Unavailable("The identity provider cannot be used. The server's log says why.") from None
    return dict(found)


async def begin(settings: Oidc, redirect_uri: str, invitation: str) -> tuple[str, Flow]:
    flow = Flow(access.new_token(), access.new_token(), access.new_token(), invitation)
    async with _client(settings, redirect_uri) as client:
        endpoint = (await _discover(client, settings))["authorization_endpoint"]
        return client.create_authorization_url(endpoint, flow.state, flow.verifier, nonce=flow.nonce)[0], flow


async def finish(
    database: Database, settings: Oidc, redirect_uri: str, flow: Flow, state: str, code: str, address: str | None
) -> str:
    """Gives the cookie's value."""
    if not secrets.compare_digest(access.digest(state), access.digest(flow.state)):
        raise Unauthorized("This sign-in was not begun in this browser. Start again.")
    claims = await _claims(settings, redirect_uri, flow, code)
    try:
        async with database.transaction() as session:
            return await _admit(session, claims, flow.invitation, address)
    except Forbidden:
        async with database.transaction() as session:
            for first in await session.exec(select(Workspace.id).where(Workspace.name == access.FIRST_WORKSPACE)):
                told = {"method": "oidc", "subject": claims["sub"], "email": claims.get("email")}
                audit.record(session, audit.on_behalf(first, "", address), "sign-in.failed", "", **told)
        raise


async def _claims(settings: Oidc, redirect_uri: str, flow: Flow, code: str) -> dict[str, Json]:
    from authlib.common.errors import AuthlibBaseError
    from authlib.oidc.core import CodeIDToken
    from joserfc import errors, jwk, jws, jwt

    async with _client(settings, redirect_uri) as client:
        provider = await _discover(client, settings)
        methods = provider.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if settings.client_secret and "client_secret_basic" not in methods:
            client.token_endpoint_auth_method = "client_secret_post"
        try:
            tokens = await client.fetch_token(provider["token_endpoint"], code=code, code_verifier=flow.verifier)
            keys = jwk.KeySet.import_key_set(await _get(client, provider["jwks_uri"]))
            registry = jws.JWSRegistry(algorithms=_SIGNED_WITH, strict_check_header=False)
            token = jwt.decode(tokens["id_token"], keys, registry=registry)
            claims = CodeIDToken(
                token.claims,
                token.header,
                {
                    "iss": {"values": [provider["issuer"]]},
                    "aud": {"values": [settings.client_id]},
                    "sub": {"essential": True},
                },
                {"nonce": flow.nonce, "client_id": settings.client_id, "access_token": tokens["access_token"]},
            )
            claims.validate(leeway=60)
        except (httpx2.HTTPError, AuthlibBaseError, errors.JoseError, ValueError, LookupError, TypeError) as error:
            _log.warning("An OIDC sign-in was refused: %s %s", type(error).__name__, getattr(error, "error", ""))
            raise Unauthorized("The identity provider's answer could not be verified. Start again.") from None
    return dict(claims)


async def _admit(session: Session, claims: dict[str, Json], token: str, address: str | None) -> str:
    identity = f"{claims['iss']} {claims['sub']}"
    await lock_name(session, identity)
    user = (await session.exec(select(User).where(User.identity == identity))).first()
    invited = (
        [(await invitations.find(session, token))[0]] if token else await _invited_by_address(session, claims, user)
    )
    if user is None and not invited:
        raise Forbidden("You have not been invited. Ask an owner of your workspace for an invitation.")
    for invitation in invited:
        named = await members.user_named(session, invitation.name)
        if invitation.role is None or (user and user.id != named.id):
            raise Forbidden(f'This link is not one with which you can sign in as "{named.name}". Ask for another.')
        if named.identity != identity and (named.identity or named.password):
            raise Forbidden(f'"{named.name}" signs in another way. Use that, or ask to be invited under another name.')
        user, named.identity = named, identity
        await invitations.use(session, invitation, address)
    assert user is not None
    return await sessions.begin(session, user, "oidc", address, invited[0].workspace_id if invited else None)


async def _invited_by_address(session: Session, claims: dict[str, Json], user: User | None) -> list[Invitation]:
    """Someone new who was invited under their e-mail address needs no link, if the provider has verified it."""
    email = claims.get("email")
    if user or claims.get("email_verified") is not True or not isinstance(email, str) or "@" not in email:
        return []
    query = select(Invitation).where(func.lower(Invitation.name) == email.lower(), Invitation.expires_at > now())
    found = list(
        await session.exec(query.where(col(Invitation.role).is_not(None)).order_by(col(Invitation.created_at)))
    )
    return [invitation for invitation in found if invitation.name == found[0].name]
