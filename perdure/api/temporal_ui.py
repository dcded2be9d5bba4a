"""The one other origin whose pages may use a browser's session: Temporal's UI, and only on the codec's routes."""

from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.settings import Settings

_ROUTES = ("/api/v1/codec/decode", "/api/v1/codec/encode")


def may_call(settings: Settings, origin: str | None, path: str) -> bool:
    return origin is not None and path in _ROUTES and origin == _origin(settings)


class Cors:
    """Stands in front of the gate, since a preflight carries no cookie and the UI must be able to read a refusal."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = self._shared = app
        if origin := _origin(settings):
            headers = ["Authorization", "Authorization-Extras", "X-Namespace"]
            self._shared = CORSMiddleware(app, [origin], ["POST"], headers, allow_credentials=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._shared if scope.get("path") in _ROUTES else self._app)(scope, receive, send)


def _origin(settings: Settings) -> str | None:
    """As a browser writes it: with no path, and no port that is the scheme's own."""
    url = urlsplit((settings.temporal_ui or "").lower())
    if url.scheme not in ("http", "https") or not url.netloc:
        return None
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}".removesuffix(":443" if url.scheme == "https" else ":80")
