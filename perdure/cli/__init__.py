"""The command line. Modules here import nothing heavy at the top, so that `perdure --help` is quick."""

import os
import sys
from typing import Annotated

import typer

from perdure.cli import (
    agents,
    authoring,
    credentials,
    credits,
    deciding,
    models,
    operating,
    running,
    stack,
    storage,
    team,
)
from perdure.cli.output import complain
from perdure.errors import PerdureError

app = typer.Typer(
    help="Run AI agents, drawn as graphs of typed blocks, durably on Temporal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _module in (running, deciding, agents, authoring, models, credentials, credits, storage, team, stack, operating):
    app.add_typer(_module.app)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"perdure {version('perdure')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="perdure")
    except PerdureError as error:
        complain(error, as_json="--json" in sys.argv)
        sys.exit(2 if error.status in (402, 404, 413, 422) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
