"""Commands for whoever operates an installation."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from perdure.settings import Settings

app = typer.Typer()


def _settings() -> "Settings":
    """From the environment or, if it names no service, those of the local stack."""
    import os

    from perdure.local import Installation
    from perdure.settings import REQUIRED, Settings

    if not any(os.environ.get(name) for name in REQUIRED) and (local := Installation()).status().pids["supervisor"]:
        return Settings.from_env({**local.server_env(), **os.environ})
    return Settings.from_env(os.environ)


@app.command()
def server(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8080,
    worker: Annotated[bool, typer.Option(help="Whether this process also runs steps.")] = True,
) -> None:
    """Run the API and a worker against services that are already up."""
    settings = _settings()
    from perdure.server.process import serve

    serve(settings, address=(host, port), worker=worker)


@app.command()
def worker() -> None:
    """Run a worker against services that are already up."""
    settings = _settings()
    from perdure.server.process import serve

    serve(settings, address=None, worker=True)
