"""Commands for writing graphs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from perdure.cli.connection import connect, is_remote
from perdure.cli.output import AsJson, emit, emit_json, emit_list, headline, inert, moment, problem_lines, table
from perdure.errors import Invalid

app = typer.Typer()
graph = typer.Typer(help="Store and list graphs.", no_args_is_help=True)
app.add_typer(graph, name="graph")

_File = Annotated[Path, typer.Argument(metavar="FILE", help="A graph, as YAML or JSON.")]


@app.command()
def check(file: _File, as_json: AsJson = False) -> None:
    """List every problem of a graph file. Needs no server.

    Exits 2 if there is an error, and 0 if there are only warnings.
    """
    from perdure.cli import files

    try:
        problems = files.checked(files.content(file)).warnings
    except Invalid as error:
        problems = error.problems
    if as_json:
        emit_json({"problems": [asdict(problem) for problem in problems]})
    else:
        emit(inert(f"{headline(str(file), problems)}\n{problem_lines(problems)}" if problems else f"{file} is valid."))
    raise typer.Exit(2 if any(problem.severity == "error" for problem in problems) else 0)


@app.command()
def blocks(
    block: Annotated[str | None, typer.Argument(help="A block's id, to see its pins.")] = None, as_json: AsJson = False
) -> None:
    """List the blocks, or describe one. Needs no server."""
    from perdure.blocks import reference
    from perdure.blocks.registry import installed
    from perdure.graph.explain import suggest

    found = (
        [reference.BlockEntry(**item) for item in connect().items("/blocks")]
        if is_remote()
        else reference.entries(installed())
    )
    ids = [entry.id for entry in found]
    if block is not None and not (found := [entry for entry in found if entry.id == block]):
        raise Invalid(f'There is no block "{block}". {suggest(block, ids, "The blocks are")}')
    if as_json:
        emit_json(found[0].model_dump() if block else {"items": [e.model_dump() for e in found], "next_cursor": None})
    elif block:
        emit(f"{found[0].id} ({found[0].effect})\n\n{found[0].description}\n\n")
        table(("pin", "", "type", "default", "meaning"), reference.pins(found[0]))
    else:
        table(("block", "effect", "does"), [(e.id, e.effect, e.description.partition("\n")[0]) for e in found])


@graph.command("save")
def save_graph(file: _File, as_json: AsJson = False) -> None:
    """Store a graph without running it, and print NAME@VERSION."""
    from perdure.cli import files
    from perdure.cli.running import save

    content = files.content(file)
    stored = save(connect(), file, content)
    emit_json(stored) if as_json else emit(f"{stored['name']}@{stored['version']}")


@graph.command("list")
def list_graphs(as_json: AsJson = False) -> None:
    """List the stored graphs, each with the version that runs by default."""
    columns = {"name": "name", "version": "version", "saved": lambda graph: moment(graph["updated_at"])}
    emit_list(connect().items("/graphs"), as_json, columns, "No graph is stored.")
