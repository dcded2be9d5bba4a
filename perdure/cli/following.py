"""Follows a run at the terminal until it ends or needs someone who is not there, then reports it."""

import sys
from typing import NoReturn

import typer

from perdure.cli import prompts
from perdure.cli.output import amount, as_text, emit, emit_json, moment, say
from perdure.cli.progress import Progress
from perdure.client.api import Api
from perdure.graph.values import Json

WAITS_FOR_A_PERSON = 3

_ADVICE = {
    "approval": "perdure approve {run}  (or reject; `perdure approvals` shows the data)",
    "outcome_unknown": "find out whether it happened, then: perdure resolve {run} {step} retry|done|fail",
    "budget": "perdure budget {run} CREDITS",
    "credits": "perdure credits grant CREDITS",
}


def follow(api: Api, run: Json, *, detach: bool, wait: bool, as_json: bool) -> NoReturn:
    say(heading(run))
    if run["temporal_url"]:
        say(f"Temporal: {run['temporal_url']}")
    if detach:
        emit_json(run) if as_json else emit(run["id"])
        raise typer.Exit
    progress = Progress()
    try:
        run = _watch(api, run["id"], progress, wait)
    except KeyboardInterrupt:
        progress.stop()
        say(f"\nThe run goes on. `perdure cancel {run['id'][:8]}` stops it.")
        raise typer.Exit(130) from None
    finally:
        progress.stop(final=True)
    for line in summary(run):
        say(line)
    emit_json(run) if as_json else print_outputs(run)
    raise typer.Exit({"completed": 0, "failed": 1, "cancelled": 1}.get(run["status"], WAITS_FOR_A_PERSON))


def heading(run: Json) -> str:
    version = f", version {run['version']}" if run["version"] else ""
    return f"{'Dry run' if run['dry_run'] else 'Run'} {run['id']} of {run['graph']}{version}"


def _watch(api: Api, run_id: str, progress: Progress, wait: bool) -> Json:
    present = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    told: set[object] = set()
    for event in api.events(run_id):
        if event:
            progress.take(event)
            if event["data"].get("reason") not in _ADVICE or event["step"] in told:
                continue
        run = api.get(f"/runs/{run_id}", wait=0 if event is None or present or wait else 1.5)
        needs = [need for need in run["waiting_for"] if need["reason"] in _ADVICE]
        if (needs or run["status"] == "paused") and not (present or wait):
            return run
        for approval in api.items("/approvals", run=run_id, status="pending") if needs and present else ():
            if (key := (approval["id"], approval["digest"])) not in told:
                told.update([key, approval["step"]])
                if (approval := api.get(f"/approvals/{approval['id']}"))["status"] == "pending":
                    progress.stop()
                    prompts.ask(api, approval)
                    told.add((approval["id"], api.get(f"/approvals/{approval['id']}")["digest"]))
        for need in run["waiting_for"]:
            if need["reason"] in (*_ADVICE, "worker") and not {need["step"] or need["detail"]} & told:
                told.add(need["step"] or need["detail"])
                progress.stop()
                say(_waiting_line(run, need))
    return api.get(f"/runs/{run_id}")


def _waiting_line(run: Json, need: Json) -> str:
    line = f"{need['node'] or 'The run'} waits for {need['reason']} since {moment(need['since'])}"
    line += (f", until {moment(need['until'])}" if need["until"] else "") + (
        f": {need['detail']}" if need["detail"] else ""
    )
    advice = _ADVICE.get(need["reason"], "").format(run=(need["run"] or run["id"])[:8], step=need["step"])
    return f"{line}\n  {advice}" if advice else line


def summary(run: Json) -> list[str]:
    lines = [_waiting_line(run, need) for need in run["waiting_for"][:10]]
    for kind in ("warnings", "errors"):
        for note in run[kind]:
            place = f" in {note['node']}" if note["node"] else ""
            lines.append(f"{kind[:-1].capitalize()}{place}: {note['message']} [{note['code']}]")
    cost = f", cost {amount(run['cost'])} credits" if run["cost"] else ""
    cost += (
        f"; a real run of these steps would cost at most {amount(run['estimate'])} credits" if run["dry_run"] else ""
    )
    then = {"failed": f" `perdure retry {run['id'][:8]}` goes on from its finished steps."}.get(run["status"], "")
    then = f" It was retried as {run['retried_by']}." if run["retried_by"] else then
    return [*lines, f"{run['status'].capitalize()}{cost}.{then}"]


def print_outputs(run: Json) -> None:
    """A run's only output is printed bare, so that it can be piped."""
    for name, value in run["outputs"].items():
        text = as_text(value)
        label = f"{name}:\n" if "\n" in text else f"{name}: "
        emit(text if len(run["outputs"]) == 1 and isinstance(value, str) else label + text)
