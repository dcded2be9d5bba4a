"""Commands for whoever operates an installation."""

import os
import signal
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.output import AsJson, emit, emit_json, say, table
from perdure.errors import Invalid

if TYPE_CHECKING:
    from perdure.local import Installation
    from perdure.settings import Settings

app = typer.Typer()


def _local() -> "Installation | None":
    """The running local stack, unless the environment names services of its own."""
    from perdure.local import Installation
    from perdure.settings import REQUIRED, VAULT_SIGN_IN

    named = any(os.environ.get(name) for name in (*REQUIRED, *VAULT_SIGN_IN))
    return local if not named and (local := Installation()).status().pids["supervisor"] else None


def _environment(local: "Installation | None") -> dict[str, str]:
    return {**(local.server_env() if local else {}), **os.environ}


def _settings() -> "Settings":
    from perdure.settings import Settings

    return Settings.from_env(_environment(_local()))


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
def vault_policy() -> None:
    """Print the Vault policy that a server needs.

    Load it with: perdure vault-policy | vault policy write perdure -
    """
    from perdure.store.vault_policy import POLICY

    emit(POLICY.rstrip())


@app.command()
def rotate_history_key() -> None:
    """Add a version to the key that encrypts histories.

    Old histories stay readable. A server's own token may not do this: set VAULT_TOKEN to an operator's.
    The local stack's Vault needs none.
    """
    import asyncio

    from perdure.settings import VAULT_SIGN_IN, VaultAccess
    from perdure.store.history_keys import RECHECK_SECONDS, rotate

    local = _local()
    token = (local and local.vault_root_token()) or os.environ.get("VAULT_TOKEN")
    env = {name: value for name, value in _environment(local).items() if name not in VAULT_SIGN_IN}
    if not env.get("PERDURE_VAULT_URL"):
        raise Invalid("Set PERDURE_VAULT_URL and VAULT_TOKEN, or start the local stack with `perdure up`.")
    if not token:
        raise Invalid("Set VAULT_TOKEN to an operator's token. The one that a server uses may not rotate the key.")
    version = asyncio.run(rotate(VaultAccess.from_env(env | {"PERDURE_VAULT_TOKEN": token})))
    say(f"The history key is now at version {version}. Running servers use it within {RECHECK_SECONDS} s.")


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
