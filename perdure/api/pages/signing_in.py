"""The four ways into a session: a password, a one-time link, an invitation, and single sign-on."""

from dataclasses import astuple
from datetime import timedelta

from fastapi import APIRouter, Request, Response

from perdure.api import gate
from perdure.api.common import App, PublicUrl
from perdure.api.pages.layout import HOME, SIGN_IN, Form, PageRoute, go_to, page
from perdure.errors import Forbidden, Invalid, PerdureError, TooMany, Unauthorized
from perdure.services.people import invitations, oidc, passwords, sessions
from perdure.services.platform import Platform
from perdure.settings import Oidc

router = APIRouter(route_class=PageRoute)

_OIDC, _OIDC_CALLBACK = "/auth/oidc", "/auth/oidc/callback"
_REFUSED = (Unauthorized, Forbidden, TooMany, Invalid)


def link_url(base: str, token: str) -> str:
    return f"{base}/auth/link/{token}"


def invitation_url(base: str, token: str) -> str:
    return f"{base}/auth/invitation/{token}"


def _keep(response: Response, base: str, name: str, value: str, life: timedelta, path: str = "/") -> Response:
    secure = base.startswith("https")
    response.set_cookie(name, value, int(life.total_seconds()), path=path, secure=secure, httponly=True, samesite="lax")
    return response


def _enter(request: Request, base: str, session: str) -> Response:
    return _keep(go_to(HOME), base, gate.cookie_name(request), session, sessions.LIFETIME)


@router.get(SIGN_IN)
async def show_sign_in(app: App) -> Response:
    return page("sign_in", oidc=bool(app.settings.oidc))


@router.post(SIGN_IN)
async def sign_in(request: Request, form: Form, app: App, base: PublicUrl) -> Response:
    name = form.get("name", "").strip()
    try:
        session = await sessions.with_password(app.database, name, form.get("password", ""), gate.address_of(request))
    except _REFUSED as error:
        return page("sign_in", error, oidc=bool(app.settings.oidc), name=name)
    return _enter(request, base, session)


@router.get("/auth/link/{token}")
async def follow_link(token: str, request: Request, app: App, base: PublicUrl) -> Response:
    return _enter(request, base, await sessions.with_link(app.database, token, gate.address_of(request)))


async def _invitation_page(app: Platform, token: str, error: PerdureError | None = None) -> Response:
    invitation, user, workspace = await invitations.describe(app.database, token)
    choosing = invitations.chooses_password(invitation, user)
    return page(
        "invitation",
        error,
        invitation=invitation,
        workspace=workspace.name,
        token=token,
        choosing=choosing,
        by_password=choosing or user.password is not None,
        oidc=bool(app.settings.oidc and invitation.role and not user.password),
        least=passwords.MIN_LENGTH,
    )


@router.get("/auth/invitation/{token}")
async def show_invitation(token: str, app: App) -> Response:
    """Looking uses nothing up, since chat programs fetch links by themselves."""
    return await _invitation_page(app, token)


@router.post("/auth/invitation/{token}")
async def accept_invitation(token: str, request: Request, form: Form, app: App, base: PublicUrl) -> Response:
    try:
        session = await invitations.accept(app.database, token, form.get("password", ""), gate.address_of(request))
    except _REFUSED as error:
        return await _invitation_page(app, token, error)
    return _enter(request, base, session)


def _provider(app: Platform) -> Oidc:
    if app.settings.oidc is None:
        raise Invalid("Single sign-on is not set up here.")
    return app.settings.oidc


@router.get(_OIDC)
async def begin_oidc(request: Request, app: App, base: PublicUrl, invitation: str = "") -> Response:
    if invitation:
        await invitations.describe(app.database, invitation)
    address, flow = await oidc.begin(_provider(app), base + _OIDC_CALLBACK, invitation)
    name = f"{gate.cookie_name(request)}_flow"
    return _keep(go_to(address), base, name, ".".join(astuple(flow)), timedelta(minutes=10), _OIDC)


@router.get(_OIDC_CALLBACK)
async def finish_oidc(request: Request, app: App, base: PublicUrl, state: str = "", code: str = "") -> Response:
    kept = request.cookies.get(name := f"{gate.cookie_name(request)}_flow", "").split(".")
    if len(kept) != 4 or not all(kept[:3]):
        raise Unauthorized("This sign-in was not begun in this browser, or took over ten minutes. Start again.")
    if not code:
        raise Unauthorized("The identity provider did not sign you in.")
    session = await oidc.finish(
        app.database, _provider(app), base + _OIDC_CALLBACK, oidc.Flow(*kept), state, code, gate.address_of(request)
    )
    response = _enter(request, base, session)
    response.delete_cookie(name, _OIDC)
    return response
