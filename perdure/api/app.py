"""Builds the application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from perdure.api import errors, pages, temporal_ui
from perdure.api.gate import Gate
from perdure.api.routes import (
    agents,
    approvals,
    audit,
    blocks,
    codec,
    credentials,
    credits,
    events,
    files,
    graphs,
    hooks,
    keys,
    limits,
    members,
    memory,
    models,
    prices,
    runs,
    workspaces,
)
from perdure.services.platform import Platform

PREFIX = "/api/v1"
MAX_BODY_BYTES = 110_000_000

SUBJECTS = (
    graphs,
    runs,
    events,
    approvals,
    agents,
    limits,
    credentials,
    credits,
    prices,
    blocks,
    models,
    files,
    memory,
    members,
    keys,
    audit,
    workspaces,
    codec,
)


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
    app.add_middleware(Gate, platform=platform)
    app.add_middleware(temporal_ui.Cors, settings=platform.settings)
    errors.install(app)
    for subject in SUBJECTS:
        app.include_router(subject.router, prefix=PREFIX)
    for router in (pages.router, hooks.router):
        app.include_router(router, include_in_schema=False)

    @app.get("/healthz", include_in_schema=False)
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
