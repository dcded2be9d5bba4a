"""How a page is sent, and a form read. Pages run no script, and load nothing from elsewhere."""

import base64
import hashlib
from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import parse_qsl

import jinja2
from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from perdure.api import errors, gate
from perdure.api.common import App, body_within
from perdure.errors import Invalid, PerdureError

HOME, SIGN_IN = "/auth/account", "/auth/sign-in"

_MAX_FORM_BYTES = 20_000
_LOADER = jinja2.PackageLoader(__package__)
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True)
_STYLE = _LOADER.get_source(_TEMPLATES, "style.css")[0]
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; form-action 'self'; "
    "frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def page(template: str, /, error: PerdureError | None = None, **values: Any) -> HTMLResponse:
    text = _TEMPLATES.get_template(f"{template}.html").render(style=_STYLE, error=error and error.message, **values)
    return HTMLResponse(text, error.status if error else 200, _HEADERS | (errors.headers_for(error) if error else {}))


def go_to(address: str) -> RedirectResponse:
    return RedirectResponse(address, 303, _HEADERS)


class PageRoute(APIRoute):
    """Shows an error as a page, and not as JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def shown(request: Request) -> Response:
            try:
                return await handle(request)
            except PerdureError as error:
                return page("notice", error, title="That did not work")

        return shown


async def _form(request: Request, app: App) -> dict[str, str]:
    gate.check_origin(app, request)
    content = await body_within(request, _MAX_FORM_BYTES)
    if len(content) > _MAX_FORM_BYTES or b"%00" in content or b"\0" in content:
        raise Invalid("The form is too large, or holds a NUL character.")
    return dict(parse_qsl(content.decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_form)]
