"""Commands that steer a run in progress."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.cli.connection import RunId, connect, full_id
from perdure.cli.output import AsJson, as_text, emit, emit_json, inert, moment, say
from perdure.errors import Conflict, Invalid, PerdureError

app = typer.Typer()

_Target = Annotated[str, typer.Argument(metavar="ID", help="An approval, or a run that waits for just one.")]
_Comment = Annotated[
    str | None, typer.Option("--comment", "-m", help="A note, which the graph gets on its comment pin.")
]


class Action(StrEnum):
    retry = "retry"
    done = "done"
    fail = "fail"


@app.command()
def approvals(
    run: Annotated[str | None, typer.Option(help="Only those of this run.")] = None, as_json: AsJson = False
) -> None:
    """List the approvals that wait, with their data."""
    api = connect()
    pending = list(api.items("/approvals", run=run and full_id(api, run), status="pending"))
    if as_json:
        emit_json({"items": pending, "next_cursor": None})
        return
    for approval in pending:
        place = f"{approval['node']} in run {approval['run'][:8]}, since {moment(approval['created_at'])}"
        emit(inert(f"{approval['id']}  {approval['title']}  [{place}]\n{as_text(approval['data'])}\n\n"))
    if not pending:
        say("No approval waits.")


@app.command()
def approve(
    target: _Target,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Edit a part of the data first.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="JSON", help="Replace the whole data first.")] = None,
    rest: Annotated[
        bool, typer.Option("--rest", help="Also approve the rest of this node's steps in this run.")
    ] = False,
    comment: _Comment = None,
    as_json: AsJson = False,
) -> None:
    """Approve what a run waits for."""
    _decide(target, {"approve": True, "comment": comment, "rest": rest}, as_json, data, changes)


@app.command()
def reject(target: _Target, comment: _Comment = None, as_json: AsJson = False) -> None:
    """Reject what a run waits for."""
    _decide(target, {"approve": False, "comment": comment}, as_json)


def _decide(
    target: str, body: dict[str, Any], as_json: bool, data: str | None = None, changes: list[str] | None = None
) -> None:
    from perdure.cli.files import typed
    from perdure.cli.prompts import edited

    api = connect()
    target = full_id(api, target, "/runs", "/approvals")
    try:
        approval = api.get(f"/approvals/{target}")
    except PerdureError as error:
        if error.status != 404:
            raise
        api.get(f"/runs/{target}")
        found = list(api.items("/approvals", run=target))
        found = [approval for approval in found if approval["status"] == "pending"] or found[-1:]
        if not found:
            raise Conflict("The run has asked for no approval.") from None
        if len(found) > 1:
            raise Invalid(
                f"The run waits for {len(found)} approvals. Name one: `perdure approvals --run {target[:8]}`."
            ) from None
        approval = found[0]
    if data is not None or changes:
        body["data"] = edited(approval["data"] if data is None else typed(data), changes or [])
    decided = api.post(f"/approvals/{approval['id']}/decision", body | {"digest": approval["digest"]})
    if as_json:
        emit_json(decided)
    elif decided["status"] == "pending":
        say(f"Counted. It needs {decided['required']} approvals of this data in all.")
    else:
        say(f"{decided['status'].capitalize()}: {decided['title'] or decided['node']}\n{as_text(decided['data'])}")


def _steer(run: str, route: str, body: Any, as_json: bool) -> None:
    api = connect()
    found = api.post(f"/runs/{full_id(api, run)}/{route}", body)
    emit_json(found) if as_json else say(f"Run {found['id']} is {found['status']}.")


@app.command()
def resolve(
    run: RunId,
    step: Annotated[str, typer.Argument(help="The step's id, as `perdure show` gives it.")],
    action: Annotated[Action, typer.Argument(help="Send it again, take it as done, or fail it.")],
    output: Annotated[
        list[str] | None, typer.Option("--output", "-o", metavar="PIN=VALUE", help="With done: what it gave.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what became of a step of unknown outcome."""
    from perdure.cli.files import pairs, typed
    from perdure.client.api import segment

    outputs = {pin: typed(text) for pin, text in pairs(output or [], "-o").items()}
    _steer(run, f"steps/{segment(step)}/resolve", {"action": action.value, "outputs": outputs}, as_json)


@app.command()
def signal(
    run: RunId,
    name: Annotated[str, typer.Argument(help="The name that a flow.wait step waits for.")],
    payload: Annotated[str | None, typer.Argument(help="JSON, or else text.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the payload from a YAML or JSON file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a named signal to a run."""
    from perdure.cli.files import data_file, typed
    from perdure.client.api import segment

    _steer(run, f"signals/{segment(name)}", data_file(file) if file else payload and typed(payload), as_json)


@app.command()
def budget(
    run: RunId, credits: Annotated[float, typer.Argument(help="The new budget, in all.")], as_json: AsJson = False
) -> None:
    """Change a run's budget."""
    _steer(run, "budget", {"budget": credits}, as_json)


@app.command()
def pause(run: RunId, as_json: AsJson = False) -> None:
    """Let a run's running steps finish, and start no more."""
    _steer(run, "pause", None, as_json)


@app.command()
def resume(run: RunId, as_json: AsJson = False) -> None:
    """Let a paused run go on."""
    _steer(run, "resume", None, as_json)


@app.command()
def cancel(
    run: RunId,
    force: Annotated[bool, typer.Option("--force", help="End it now, even with no worker.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop a run. Nothing is undone."""
    _steer(run, "cancel", {"force": force}, as_json)
