"""Checks keys and sessions in front of the router, so no route can forget to, and no body is read for a stranger."""

from fastapi.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.api import errors, temporal_ui
from perdure.errors import Forbidden, Invalid, PerdureError
from perdure.services import access
from perdure.services.access import Caller
from perdure.services.platform import Platform


class Gate:
    def __init__(self, app: ASGIApp, platform: Platform) -> None:
        self._app, self._platform = app, platform

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            connection = HTTPConnection(scope)
            try:
                if scope["path"].startswith("/api/"):
                    connection.state.caller = await self._caller(connection)
                if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                    raise Invalid("The address holds a NUL character.")
            except PerdureError as error:
                await errors.response(error)(scope, receive, send)
                return
        await self._app(scope, receive, send)

    async def _caller(self, connection: HTTPConnection) -> Caller:
        scheme, _, key = connection.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" and cookie_name(connection) in connection.cookies:
            return await signed_in(self._platform, connection)
        token = key if scheme.lower() == "bearer" else None
        return await access.authenticate(self._platform.database, token, "key", address_of(connection))


async def signed_in(platform: Platform, connection: HTTPConnection) -> Caller:
    check_origin(platform, connection)
    token = connection.cookies.get(cookie_name(connection)) or "none"
    return await access.authenticate(platform.database, token, "session", address_of(connection))


def check_origin(platform: Platform, connection: HTTPConnection) -> None:
    """A browser adds our cookie to requests that other pages make, those on other ports of this host included."""
    origin = connection.headers.get("Origin")
    if origin is None and connection.scope.get("method") in ("GET", "HEAD"):
        return
    if temporal_ui.may_call(platform.settings, origin, connection.scope["path"]):
        return
    if not origin or (
        origin != platform.settings.public_url and origin.partition("://")[2] != connection.headers.get("Host")
    ):
        raise Forbidden("A browser session works only from Perdure's own pages. Elsewhere, use an API key.")


def cookie_name(connection: HTTPConnection) -> str:
    """Cookies are shared between the ports of a host, and several installations may run on one."""
    port = connection.headers.get("Host", "").rpartition(":")[2]
    return f"perdure_session_{port}" if port.isascii() and port.isdecimal() else "perdure_session"


def address_of(connection: HTTPConnection) -> str | None:
    return connection.client.host if connection.client else None


def public_url(platform: Platform, connection: HTTPConnection) -> str:
    return platform.settings.public_url or str(connection.base_url).rstrip("/")
