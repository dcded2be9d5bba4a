"""Commands for agents and the autopilot."""

import sys
from typing import Annotated, Any

import typer

from perdure.cli.connection import RunId, connect, full_id, route
from perdure.cli.output import AsJson, emit, emit_json, say
from perdure.errors import Invalid

app = typer.Typer()

_AGENTS = ("ai.agent", "ai.autopilot")


@app.command("say")
def send_message(
    run: RunId, text: str, step: Annotated[str | None, typer.Option(help="The agent, if several are at work.")] = None
) -> None:
    """Send a message to an agent at work. It is told in its next turn."""
    api = connect()
    api.post(f"/runs/{full_id(api, run)}/messages", {"text": text, "step": step})
    say("Sent.")


@app.command()
def transcript(
    run: RunId,
    step: Annotated[str | None, typer.Argument(help="The agent's step or node. If left out, the first.")] = None,
    turn: Annotated[int | None, typer.Option(help="Print exactly what the model received in this turn.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print an agent's transcript."""
    api = connect()
    steps = f"/runs/{full_id(api, run)}/steps"
    agent = next(
        (s["id"] for s in api.items(steps) if s["block"] in _AGENTS and step in (None, s["id"], s["node"])), None
    )
    if agent is None:
        raise Invalid(f"No agent{f' called {step}' if step else ''} has begun in this run.")
    if turn is not None:
        emit_json(api.get(f"{steps}{route(f'{agent}.turn-{turn}', 'request')}"))
        return
    entries = api.items(f"{steps}{route(agent, 'transcript')}", limit=200)
    if as_json:
        emit_json({"items": list(entries), "next_cursor": None})
    for entry in entries:
        for line in _lines(entry):
            emit(line)


def _lines(entry: Any) -> list[str]:
    kind, content = entry["kind"], entry["content"]
    if kind == "setup":
        tools = ", ".join(tool["name"] for tool in content["tools"]) or "none"
        return [f"system: {content['system']}"] * bool(content["system"]) + [f"tools: {tools}"]
    if kind == "reply":
        calls = [f"  calls {call['name']} {call['arguments']} [{call['id']}]" for call in content["calls"]]
        return [f"\nturn {entry['turn']}: {content['text']}".rstrip(), *calls]
    if kind == "result":
        return [f"  {'failure' if content['failed'] else 'result'} [{content['call']}]: {content['text']}"]
    return [f"{content.get('by') or content.get('role') or kind}: {content['text']}"] if content else []


@app.command()
def chat(
    message: Annotated[str | None, typer.Argument(help="If left out, you are asked, again after each answer.")] = None,
    model: Annotated[str | None, typer.Option(envvar="PERDURE_MODEL", help="Such as openai/gpt-5-mini.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on with the chat that this run answered.")
    ] = None,
    budget: Annotated[float | None, typer.Option(metavar="CREDITS", help="The most that each answer may cost.")] = None,
    as_json: AsJson = False,
) -> None:
    """Talk to the autopilot, which finds and runs blocks, and writes and runs graphs, with your rights."""
    from perdure.cli.following import follow

    if not (model or after):
        raise Invalid("Name a model, as in --model openai/gpt-5-mini, or set PERDURE_MODEL.")
    if message is None and not (sys.stdin and sys.stdin.isatty()):
        raise Invalid("Give a message, or run this at a terminal.")
    api = connect()
    after = after and full_id(api, after)
    while text := message or typer.prompt("You", "", show_default=False, err=True).strip():
        run = api.post("/chat", {"message": text, "model": model, "after": after, "budget": budget})
        after = run["id"]
        try:
            follow(api, run, detach=False, wait=False, as_json=as_json)
        except typer.Exit as end:
            if message or end.exit_code > 1:
                say(f"To go on: perdure chat --after {run['id'][:8]}")
                raise
