"""What a user can do about themselves: get a key, change their password or workspace, and sign out."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from perdure.api import gate
from perdure.api.common import App, PublicUrl
from perdure.api.pages.layout import HOME, SIGN_IN, Form, PageRoute, go_to, page
from perdure.errors import Forbidden, Invalid, PerdureError, TooMany, Unauthorized
from perdure.services.access import Caller
from perdure.services.people import keys, passwords, sessions
from perdure.services.platform import Platform

router = APIRouter(route_class=PageRoute)

_KEY_DAYS = 90


async def _signed_in(request: Request, app: App) -> Caller:
    return await gate.signed_in(app, request)


_User = Annotated[Caller, Depends(_signed_in)]


async def _account(app: Platform, caller: Caller, error: PerdureError | None = None, **news: Any) -> Response:
    user, workspaces = await sessions.account(app.database, caller)
    return page(
        "account",
        error,
        caller=caller,
        others=[workspace.name for workspace in workspaces if workspace.id != caller.workspace],
        temporal=app.settings.temporal_ui,
        may_have_password=user.password is not None or user.identity is None,
        needs_old=sessions.needs_old_password(user, caller),
        least=passwords.MIN_LENGTH,
        days=_KEY_DAYS,
        **news,
    )


@router.get("/")
async def start() -> Response:
    return go_to(HOME)


@router.get(HOME)
async def show_account(request: Request, app: App) -> Response:
    try:
        return await _account(app, await gate.signed_in(app, request))
    except Unauthorized:
        return go_to(SIGN_IN)


@router.post("/auth/key")
async def make_key(caller: _User, app: App, base: PublicUrl) -> Response:
    _, token = await keys.create(app.database, caller, "command line", None, _KEY_DAYS * 86_400)
    return await _account(app, caller, key=token, base=base)


@router.post("/auth/password")
async def change_password(caller: _User, form: Form, app: App) -> Response:
    try:
        await sessions.change_password(app.database, caller, form.get("old", ""), form.get("password", ""))
    except (Unauthorized, Forbidden, TooMany, Invalid) as error:
        return await _account(app, caller, error)
    return await _account(app, caller, done="Your password is set, and your other sessions have ended.")


@router.post("/auth/workspace")
async def switch_workspace(caller: _User, form: Form, app: App) -> Response:
    await sessions.switch(app.database, caller, form.get("workspace", ""))
    return go_to(HOME)


@router.post("/auth/sign-out")
async def sign_out(request: Request, caller: _User, app: App) -> Response:
    await sessions.end(app.database, caller)
    response = go_to(SIGN_IN)
    response.delete_cookie(gate.cookie_name(request))
    return response
