"""Commands for a workspace's credentials, credit and members."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connection import connect
from perdure.cli.output import AsJson, amount, emit, emit_json, emit_list, moment, say
from perdure.errors import Invalid

if TYPE_CHECKING:
    from perdure.blocks.providers import Provider

app = typer.Typer()
credential = typer.Typer(help="Store and list credentials. Their secrets live in Vault.", no_args_is_help=True)
credits = typer.Typer()
member = typer.Typer(help="Add and list the workspace's users.", no_args_is_help=True)
app.add_typer(credential, name="credential")
app.add_typer(credits, name="credits")
app.add_typer(member, name="member")


def _route(kind: str, name: str) -> str:
    from perdure.client.api import segment

    return f"/{kind}/{segment(name)}"


@credential.command("set")
def set_credential(
    name: Annotated[str, typer.Argument(help="What graphs call it.")],
    provider: Annotated[str | None, typer.Option(help="If unset: http with --host, and otherwise the name.")] = None,
    host: Annotated[list[str] | None, typer.Option(help="For http: a host that the key may be sent to.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Where a model provider is reached.")] = None,
) -> None:
    """Store a credential. The key is asked for, or read from standard input, and is never an argument."""
    from perdure.blocks.registry import installed

    provider = provider or ("http" if host else name)
    key = _read_key(name, installed().providers.get(provider))
    connect().send(
        "PUT",
        _route("credentials", name),
        {"provider": provider, "api_key": key, "base_url": base_url, "hosts": host or []},
    )
    say(f'Stored "{name}" in Vault.')


def _read_key(name: str, provider: "Provider | None") -> str:
    variable = provider.key_variable if provider else None
    if sys.stdin.isatty():
        if variable and os.environ.get(variable) and typer.confirm(f"Use the key in {variable}?", True, err=True):
            return os.environ[variable]
        return str(typer.prompt(f'Key for "{name}"', "", hide_input=True, show_default=False, err=True))
    from perdure.graph.reading import unicode_encoding

    content = sys.stdin.buffer.read(100_000)
    key = content.decode(unicode_encoding(content), errors="replace").strip()
    if not key and provider and "api_key" in provider.needs:
        raise Invalid(
            f'No key came on standard input. Try: printf %s "${variable or "KEY"}" | perdure credential set {name}'
        )
    return key


@credential.command("list")
def list_credentials(as_json: AsJson = False) -> None:
    """List the credentials, without their secrets."""
    columns = {"name": "name", "provider": "provider", "for": _reach, "changed": lambda c: moment(c["updated_at"])}
    emit_list(connect().items("/credentials"), as_json, columns, "No credential is stored.")


def _reach(found: Any) -> str:
    return str(found["base_url"] or ", ".join(found["hosts"]))


@credential.command("remove")
def remove_credential(name: str) -> None:
    """Delete a credential and its secret."""
    connect().send("DELETE", _route("credentials", name))
    say(f'Removed "{name}".')


@credits.callback(invoke_without_command=True)
def show_credits(context: typer.Context, as_json: AsJson = False) -> None:
    """Show the workspace's credit. 1 credit is 1 US cent."""
    if context.invoked_subcommand is None:
        _balance(connect().get("/credits"), as_json)


def _balance(sums: Any, as_json: bool) -> None:
    limit = "without limit" if sums["overage"] is None else f"by at most {amount(sums['overage'])}"
    text = f"Balance {amount(sums['balance'])}, held {amount(sums['held'])}, spent {amount(sums['spent'])}."
    emit_json(sums) if as_json else emit(f"{text} The balance may go below zero {limit}.")


@credits.command()
def grant(credits: float, as_json: AsJson = False) -> None:
    """Add credit."""
    _balance(connect().post("/credits/grants", {"credits": credits}), as_json)


@credits.command()
def overage(
    credits: Annotated[float | None, typer.Argument(help="If left out, no limit.")] = None, as_json: AsJson = False
) -> None:
    """Limit how far the balance may go below zero."""
    _balance(connect().send("PUT", "/credits/overage", {"overage": credits}), as_json)


@credits.command()
def ledger(
    run: Annotated[str | None, typer.Option(help="Only this run's entries.")] = None, as_json: AsJson = False
) -> None:
    """List the ledger's entries, oldest first."""
    from perdure.cli.connection import full_id

    api = connect()
    columns = {
        "when": lambda e: moment(e["at"]),
        "kind": lambda e: e["kind"] + " (estimated)" * e["estimated"],
        "credits": lambda e: amount(e["amount"]),
        "run": "run",
        "step": "step",
    }
    emit_list(api.items("/credits/ledger", run=run and full_id(api, run)), as_json, columns, "The ledger is empty.")


@app.command()
def price(
    model: Annotated[str, typer.Argument(help="provider/name")],
    input: Annotated[float, typer.Argument(help="US dollars per million input tokens.")],
    output: Annotated[float, typer.Argument(help="US dollars per million output tokens.")],
) -> None:
    """Set a model's price, in place of the published one."""
    connect().send("PUT", "/prices", {"model": model, "input": input, "output": output})
    say(f"Priced {model}.")


@member.command("add")
def add_member(
    name: str, role: Annotated[str, typer.Option(help="viewer, approver, editor or owner.")] = "approver"
) -> None:
    """Add a user, and print their new API key. They use it as PERDURE_API_KEY."""
    emit(connect().post("/members", {"name": name, "role": role})["key"])


@member.command("list")
def list_members(as_json: AsJson = False) -> None:
    """List the users and their roles."""
    emit_list(connect().items("/members"), as_json, {"name": "name", "role": "role"}, "")


@member.command("remove")
def remove_member(name: str) -> None:
    """Remove a user and their keys."""
    connect().send("DELETE", _route("members", name))
    say(f'Removed "{name}".')
