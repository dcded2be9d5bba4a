"""Commands for whoever operates an installation."""

import signal
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.output import AsJson, emit, emit_json, say, table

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


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the services, and replay live runs on this build.

    Run it before a deploy. Exits 1 if anything is wrong. It changes nothing.
    """
    import asyncio

    settings = _settings()
    from perdure.server.doctor import examine

    findings = asyncio.run(examine(settings))
    if as_json:
        emit_json({"findings": [asdict(finding) for finding in findings]})
    else:
        table(("check", "result", ""), [(f.check, "ok" if f.ok else "FAILED", f.detail) for f in findings])
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)


@app.command()
def chaos(
    runs: Annotated[int, typer.Option(min=1, max=100_000, help="How many runs to drive.")] = 60,
    kills: Annotated[int, typer.Option(min=0, max=10_000, help="How many times to kill processes.")] = 6,
    seed: Annotated[int, typer.Option(help="Decides the decisions, the victims and the moments.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Test the guarantees by killing a throwaway installation.

    It drives runs with approvals and payments, kills each service again and again, and checks what arrived.
    Exits 1 if a promise was broken. Your own installation is not touched.
    """
    from perdure.chaos.trial import run_trial

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = run_trial(runs, kills, seed, say)
    if as_json:
        emit_json(asdict(report))
    else:
        killed = ", ".join(f"{name} {count}" for name, count in report.killed.items())
        emit(f"{report.runs} runs, {report.kills} kills ({killed or 'none'}), seed {report.seed}, {report.seconds} s")
        emit(", ".join(f"{name}: {count}" for name, count in report.figures.items()))
        for promise, breaches in report.breaches.items():
            emit("\n    ".join([f"{'BROKEN' if breaches else 'held  '}  {promise}", *breaches[:10]]))
        if report.kept:
            say(f"The installation is stopped, and kept in {report.kept}.")
    raise typer.Exit(0 if report.passed else 1)
