"""Commands for credit and prices."""

import sys
from typing import Annotated, Any

import typer

from perdure.cli.connection import RunId, connect, full_id, route
from perdure.cli.output import AsJson, amount, emit, emit_json, emit_list, moment, say, table
from perdure.errors import Invalid

app = typer.Typer()
credits = typer.Typer()
app.add_typer(credits, name="credits")

_Workspace = Annotated[str | None, typer.Option(help="For operators: another workspace.")]
_Note = Annotated[str | None, typer.Option("--note", "-m", help="Why, for the statement.")]
_Since = Annotated[str | None, typer.Option(metavar="DATE", help="The first day or moment, in UTC unless it says.")]
_Until = Annotated[str | None, typer.Option(metavar="DATE", help="The first day or moment that is left out.")]


@credits.callback(invoke_without_command=True)
def show_credits(context: typer.Context, workspace: _Workspace = None, as_json: AsJson = False) -> None:
    """Show and manage the workspace's credit. 1 credit is 1 US cent."""
    if context.invoked_subcommand is None:
        _balance(connect().get("/credits", workspace=workspace), as_json)
    elif workspace:
        raise Invalid(f"Put --workspace after {context.invoked_subcommand}.")


def _balance(sums: Any, as_json: bool) -> None:
    limit = "without limit" if sums["overage"] is None else f"by at most {amount(sums['overage'])}"
    text = f"Balance {amount(sums['balance'])}, held {amount(sums['held'])}, spent {amount(sums['spent'])}."
    tier = f" The tier is {sums['tier']['name']}." if sums["tier"] else ""
    emit_json(sums) if as_json else emit(f"{text} The balance may go below zero {limit}.{tier}")


def _change(method: str, path: str, body: dict[str, Any], workspace: str | None) -> Any:
    return connect().send(method, path, body, {"workspace": workspace})


@credits.command()
def grant(credits: float, note: _Note = None, workspace: _Workspace = None, as_json: AsJson = False) -> None:
    """Add credit."""
    _balance(_change("POST", "/credits/grants", {"credits": credits, "note": note}, workspace), as_json)


@credits.command()
def refund(
    run: RunId,
    step: Annotated[str | None, typer.Option(help="Only this step.")] = None,
    credits: Annotated[float | None, typer.Option(help="Only this much.")] = None,
    note: _Note = None,
    workspace: _Workspace = None,
    as_json: AsJson = False,
) -> None:
    """Give back what an ended run has cost."""
    body = {"run": run if workspace else full_id(connect(), run), "step": step, "credits": credits, "note": note}
    _balance(_change("POST", "/credits/refunds", body, workspace), as_json)


@credits.command()
def overage(
    credits: Annotated[str, typer.Argument(metavar="CREDITS|unlimited")],
    workspace: _Workspace = None,
    as_json: AsJson = False,
) -> None:
    """Limit how far the balance may go below zero."""
    try:
        limit = None if credits == "unlimited" else float(credits)
    except ValueError:
        raise Invalid('Give a number of credits, or "unlimited".') from None
    _balance(_change("PUT", "/credits/overage", {"overage": limit}, workspace), as_json)


@credits.command()
def buy(credits: int) -> None:
    """Print an address at which to pay for credit through Stripe."""
    emit(connect().post("/credits/checkout", {"credits": credits})["url"])


@credits.command()
def ledger(
    run: Annotated[str | None, typer.Option(help="Only this run's entries.")] = None,
    workspace: _Workspace = None,
    as_json: AsJson = False,
) -> None:
    """List the ledger's entries, oldest first."""
    api = connect()
    columns = {
        "when": lambda e: moment(e["at"]),
        "kind": lambda e: e["kind"] + " (estimated)" * e["estimated"],
        "credits": lambda e: amount(e["amount"]),
        "run": "run",
        "step": "step",
    }
    entries = api.items("/credits/ledger", run=run and full_id(api, run), workspace=workspace)
    emit_list(entries, as_json, columns, "The ledger is empty.")


@credits.command()
def usage(
    by: Annotated[str, typer.Option(help="graph, model, block, run or day.")] = "graph",
    since: _Since = None,
    until: _Until = None,
    workspace: _Workspace = None,
    as_json: AsJson = False,
) -> None:
    """Sum what was spent."""
    found = connect().items("/credits/usage", by=by, since=since, until=until, workspace=workspace)
    columns = {by: lambda u: u["name"] or "(none)", "credits": lambda u: amount(u["cost"]), "runs": "runs"}
    emit_list(found, as_json, columns, "Nothing was spent.")


@credits.command()
def statement(since: _Since = None, until: _Until = None, workspace: _Workspace = None) -> None:
    """Print every grant, charge and refund as CSV."""
    content = connect().download("/credits/statement", since=since, until=until, workspace=workspace)
    if sys.stdout.isatty():
        emit(b"".join(content).decode("utf-8-sig"))
    else:
        sys.stdout.buffer.writelines(content)


@app.command()
def price(
    subject: Annotated[
        str | None, typer.Argument(metavar="MODEL|BLOCK", help="If left out, the prices that are set are listed.")
    ] = None,
    input: Annotated[float | None, typer.Argument(help="A model's US dollars per million input tokens.")] = None,
    output: Annotated[float | None, typer.Argument(help="A model's US dollars per million output tokens.")] = None,
    run: Annotated[float | None, typer.Option(help="A block's credits for each step.")] = None,
    second: Annotated[float | None, typer.Option(help="A block's credits for each second.")] = None,
    byte: Annotated[float | None, typer.Option(help="A block's credits for each byte of its inputs.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Go back to the published price.")] = False,
    workspace: _Workspace = None,
) -> None:
    """Set a model's or a block's price, in place of the published one."""
    rates = {name: rate for name, rate in {"run": run, "second": second, "byte": byte}.items() if rate is not None}
    if subject is None:
        _list_prices(workspace)
    elif remove:
        connect().send(
            "DELETE", route("prices" if "/" in subject else "block-prices", subject), None, {"workspace": workspace}
        )
        say(f"{subject} has its published price again.")
    elif bool(rates) == (input is not None) or (input is None) != (output is None):
        raise Invalid("Give a model INPUT and OUTPUT, or give a block any of --run, --second and --byte.")
    else:
        body = {"block": subject, **rates} if rates else {"model": subject, "input": input, "output": output}
        _change("PUT", "/block-prices" if rates else "/prices", body, workspace)
        say(f"Priced {subject}.")


def _list_prices(workspace: str | None) -> None:
    api = connect()
    rows = [
        (p["model"], f"${p['input']:g} in and ${p['output']:g} out, per million tokens")
        for p in api.items("/prices", workspace=workspace)
    ]
    rows += [
        (
            p["block"],
            ", ".join(f"{p[unit]:g} credits a {unit}" for unit in ("run", "second", "byte") if p[unit]) or "free",
        )
        for p in api.items("/block-prices", workspace=workspace)
    ]
    table(("of", "price"), rows, "No price is set, so the published ones hold.")
