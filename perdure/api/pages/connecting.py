"""Where a service sends the browser once a person has answered its OAuth consent page."""

from fastapi import APIRouter, Request, Response

from perdure.api.common import App
from perdure.api.gate import address_of
from perdure.api.pages.layout import PageRoute, page
from perdure.errors import Invalid
from perdure.services.credentials import oauth

router = APIRouter(route_class=PageRoute)

OAUTH_CALLBACK = "/auth/oauth/callback"


@router.get(OAUTH_CALLBACK)
async def finish_connecting(request: Request, app: App, state: str = "", code: str = "") -> Response:
    if not code:
        raise Invalid("The service did not grant access, so nothing has changed.")
    row = await oauth.finish(app, state, code, address_of(request))
    return page("notice", title="Connected", done=f'The credential "{row.name}" is ready. You can close this tab.')
