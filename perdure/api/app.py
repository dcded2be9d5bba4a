"""Builds the application. Keys are checked in front of the router, so no route can forget to, and no body is read
for a stranger."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.api import errors
from perdure.api.routes import approvals, blocks, credentials, credits, events, graphs, members, runs
from perdure.errors import Invalid, PerdureError
from perdure.services import access
from perdure.services.platform import Platform

PREFIX = "/api/v1"
MAX_BODY_BYTES = 110_000_000


class _Gate:
    def __init__(self, app: ASGIApp, platform: Platform) -> None:
        self._app, self._platform = app, platform

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"].startswith("/api/"):
            connection = HTTPConnection(scope)
            scheme, _, key = connection.headers.get("Authorization", "").partition(" ")
            try:
                database = self._platform.database
                connection.state.caller = await access.authenticate(
                    database, key if scheme.lower() == "bearer" else None
                )
                if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                    raise Invalid("The address holds a NUL character.")
            except PerdureError as error:
                await errors.response(error)(scope, receive, send)
                return
        await self._app(scope, receive, send)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        return document


def create_app(platform: Platform) -> FastAPI:
    app = _App(
        title="Perdure",
        summary="Durable AI agents, drawn as graphs of typed blocks.",
        version=version("perdure"),
        max_body_size=MAX_BODY_BYTES,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={"4XX": {"model": errors.Error}, "5XX": {"model": errors.Error}},
    )
    app.state.platform = platform
    app.add_middleware(_Gate, platform=platform)
    errors.install(app)
    for subject in (graphs, runs, events, approvals, credentials, credits, blocks, members):
        app.include_router(subject.router, prefix=PREFIX)

    @app.get("/healthz", include_in_schema=False)
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
