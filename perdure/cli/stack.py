"""Commands for the local stack."""

import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.connection import connect
from perdure.cli.output import AsJson, emit, emit_json, say

if TYPE_CHECKING:
    from perdure.local import Installation, Status

app = typer.Typer()


def _installation() -> "Installation":
    from perdure.local import Installation

    return Installation()


def _addresses(status: "Status") -> str:
    temporal = status.temporal_ui or status.temporal_address
    return f"API       {status.url}/docs\nTemporal  {temporal}\nData      {status.home}"


@app.command()
def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is up, and leave it running.")] = False,
) -> None:
    """Install and start Temporal, PostgreSQL, Vault and the server."""
    installation = _installation()
    already = installation.status().running
    say(f"Perdure is up.\n{_addresses(installation.up())}")
    if detach or already:
        return
    say("Ctrl-C stops it, and keeps all data.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        installation.wait()
        return
    down()


@app.command()
def down() -> None:
    """Stop the local stack, keeping all data."""
    say("Perdure is stopped." if _installation().down() else "Perdure was not running.")


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show the local stack's addresses and processes."""
    found = _installation().status()
    if as_json:
        emit_json(asdict(found))
        return
    processes = ", ".join(f"{name} {pid}" for name, pid in found.pids.items() if pid)
    if found.running:
        emit(f"Perdure is up.\n{_addresses(found)}\nProcesses {processes}")
    else:
        emit(f"Perdure is partly up ({processes}). Run `perdure up`." if processes else "Perdure is not running.")


@app.command()
def token() -> None:
    """Print the local owner's API key."""
    emit(_installation().token())


@app.command("open")
def open_ui(browser: Annotated[bool, typer.Option(help="Whether to start a browser.")] = True) -> None:
    """Sign in, in a browser. The link that is printed works once, for five minutes.

    With a key that is not an operator's, it opens the sign-in page.
    """
    import webbrowser

    api = connect()
    operator = "admin" in api.get("/me")["scopes"]
    emit(address := api.post("/me/sign-in-link")["url"] if operator else api.url)
    sys.stdout.flush()
    if browser:
        webbrowser.open(address)
