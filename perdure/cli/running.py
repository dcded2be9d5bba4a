"""Commands that start runs and look at them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connection import RunId, connect, full_id, is_remote
from perdure.cli.credentials import offer_keys
from perdure.cli.output import AsJson, amount, emit, emit_json, moment, problem_lines, say, table
from perdure.errors import Invalid, PerdureError

if TYPE_CHECKING:
    from perdure.client.api import Api
    from perdure.graph.plan import Input

app = typer.Typer()

_Inputs = Annotated[
    list[str] | None, typer.Option("--input", "-i", metavar="KEY=VALUE", help="An input; for a file, its path.")
]
_Budget = Annotated[
    float | None, typer.Option(metavar="CREDITS", help="The most that the run may spend. 1 credit is 1 US cent.")
]
_Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and return at once.")]
_Wait = Annotated[bool, typer.Option("--wait", help="Without a terminal, keep waiting while the run needs a person.")]


@app.command()
def run(
    graph: Annotated[
        str, typer.Argument(metavar="FILE|NAME", help="A graph file, or a stored graph as NAME or NAME@VERSION.")
    ],
    input: _Inputs = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Inputs as YAML or JSON; - reads standard input.")
    ] = None,
    budget: _Budget = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Run only pure blocks, and estimate the cost.")] = False,
    imitate: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A dry run in which this model makes up results.")
    ] = None,
    detach: _Detach = False,
    wait: _Wait = False,
    as_json: AsJson = False,
) -> None:
    """Run a graph, starting the local stack if no server is set.

    Exits 0 if it completed, 1 if it failed or was cancelled, 2 if it is invalid, and 3 if it waits for a person.
    """
    from perdure.cli import files
    from perdure.cli.following import follow
    from perdure.graph import reading

    if budget is not None and not 0 <= budget <= 10**12:
        raise Invalid("--budget must be a number of credits, 0 or more.")
    path = Path(graph)
    if re.search(r"/|\.(ya?ml|json)$|^-$|^.{200}", graph, re.IGNORECASE) or path.is_file():
        with files.about(path):
            file = files.content(path)
            # Another server may have blocks that are not installed here, so only it can check the rest.
            declared = (
                files.declared_inputs(reading.read(file)) if is_remote() else files.checked(file).plan.graphs[""].inputs
            )
        values = files.run_inputs(declared, input or [], inputs, path)
        api = connect()
        stored = save(api, path, file)
    else:
        api = connect()
        name, _, version = graph.partition("@")
        stored, declared = _stored(api, name, version or None)
        values = files.run_inputs(declared, input or [], inputs, None)
    body = {"graph": stored["name"], "version": stored["version"], "inputs": values, "budget": budget}
    body |= {"dry_run": True, "imitate": imitate} if dry_run or imitate else {}
    with files.about(graph):
        try:
            started = api.post("/runs", body)
        except PerdureError as error:
            if error.code != "missing-credential" or not offer_keys(api, stored["name"], stored["version"]):
                raise
            started = api.post("/runs", body)
    follow(api, started, detach=detach, wait=wait, as_json=as_json)


def save(api: "Api", path: Path, file: bytes) -> Any:
    from perdure.cli import files
    from perdure.errors import Problem

    with files.about(path):
        stored = api.post("/graphs", file)
    if stored["warnings"]:
        say(problem_lines(Problem(**warning) for warning in stored["warnings"]))
    return stored


def _stored(api: "Api", name: str, version: object) -> tuple[Any, dict[str, "Input"]]:
    from perdure.cli import files
    from perdure.client.api import segment
    from perdure.graph.reading import Document

    stored = api.get(f"/graphs/{segment(name)}", version=version)
    return stored, files.declared_inputs(Document(stored["document"]))


@app.command()
def retry(
    run: RunId,
    step: Annotated[str | None, typer.Option("--from", metavar="STEP", help="A step or node to run afresh.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--with", metavar="KEY=VALUE", help="A changed input of that step.")
    ] = None,
    input: _Inputs = None,
    version: Annotated[int | None, typer.Option(help="Another version of the graph.")] = None,
    budget: _Budget = None,
    detach: _Detach = False,
    wait: _Wait = False,
    as_json: AsJson = False,
) -> None:
    """Run again what is left of a run, reusing its finished steps."""
    from perdure.cli import files
    from perdure.cli.following import follow

    api = connect()
    old = api.get(f"/runs/{full_id(api, run)}")
    declared = _stored(api, old["graph"], version or old["version"])[1] if input else {}
    body = {
        "from": step,
        "with": {key: files.typed(text) for key, text in files.pairs(changes or [], "--with").items()},
        "inputs": files.run_inputs(declared, input or [], None, None, whole=False),
        "version": version,
        "budget": budget,
    }
    follow(api, api.post(f"/runs/{old['id']}/retry", body), detach=detach, wait=wait, as_json=as_json)


@app.command()
def runs(
    graph: Annotated[str | None, typer.Option(help="Only the runs of this graph.")] = None,
    status: Annotated[str | None, typer.Option(help="Only runs that are, say, waiting or failed.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    page = connect().get("/runs", graph=graph, status=status, limit=limit)
    if as_json:
        emit_json(page)
        return
    rows = [
        (
            run["id"],
            f"{run['graph']}@{run['version']}" if run["version"] else run["graph"],
            run["status"],
            ", ".join(dict.fromkeys(wait["reason"] for wait in run["waiting_for"])),
            amount(run["cost"]),
            moment(run["created_at"]),
        )
        for run in page["items"]
    ]
    table(("id", "graph", "status", "waits for", "credits", "started"), rows, "There are no such runs.")


@app.command()
def show(
    run: RunId,
    step: Annotated[str | None, typer.Argument(help="A step's id, or a node for its first step.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run and its steps, or one step in full."""
    from perdure.cli.following import heading, print_outputs, summary
    from perdure.client.api import segment

    api = connect()
    step = f"{step}:1" if step and ":" not in step else step
    found = api.get(f"/runs/{full_id(api, run)}" + (f"/steps/{segment(step)}" if step else ""))
    if step or as_json:
        emit_json(found)
        return
    emit(f"{heading(found)}, started {moment(found['created_at'])}")
    if found["temporal_url"]:
        emit(f"Temporal: {found['temporal_url']}")
    page = api.get(f"/runs/{found['id']}/steps", limit=200)
    rows = [(s["id"], s["block"], s["status"], s["attempts"], amount(s["cost"]), _remark(s)) for s in page["items"]]
    table(("step", "block", "status", "attempts", "credits", ""), rows, "No step has begun.")
    if page["next_cursor"]:
        say("Those are its first 200 steps. The API lists them all.")
    emit("\n".join(summary(found)))
    print_outputs(found)


def _remark(step: Any) -> str:
    if step["error"]:
        return str(step["error"]["message"][:80])
    if counts := step["progress"]:
        return f"{counts['done']:,} of {counts['total']:,} done, {counts['failed']:,} failed"
    return "reused" if step["reused_from"] else ""
