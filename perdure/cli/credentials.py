"""Commands for credentials. A secret is asked for or read from standard input, and is never an argument."""

import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connection import connect, route
from perdure.cli.output import AsJson, emit, emit_list, inert, moment, say
from perdure.errors import Invalid

if TYPE_CHECKING:
    from perdure.client.api import Api

app = typer.Typer()
credential = typer.Typer(help="Store and list credentials. Their secrets live in Vault.", no_args_is_help=True)
app.add_typer(credential, name="credential")

_CONSENT_SECONDS = 900
_Personal = Annotated[bool, typer.Option("--personal", help="Your own, which only the runs that you start use.")]


def _scope(personal: bool) -> str:
    return "user" if personal else "workspace"


def _at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


@credential.command("set")
def set_credential(
    name: Annotated[str, typer.Argument(help="What graphs call it.")],
    provider: Annotated[
        str | None, typer.Option(help="If unset: http with --host, mcp with --command, and otherwise the name.")
    ] = None,
    host: Annotated[list[str] | None, typer.Option(help="For http: a host that the secret may be sent to.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Where the provider is reached.")] = None,
    username: Annotated[str | None, typer.Option(help="The secret is this user's password.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The secrets are these headers' values, one a line.")
    ] = None,
    client_id: Annotated[str | None, typer.Option(help="OAuth: the secret is this client's, if it has one.")] = None,
    authorize_url: Annotated[str | None, typer.Option(help="OAuth: where a person consents.")] = None,
    token_url: Annotated[str | None, typer.Option(help="OAuth: where tokens come from.")] = None,
    scope: Annotated[list[str] | None, typer.Option(help="OAuth: a scope to ask for.")] = None,
    client_auth: Annotated[str | None, typer.Option(help="OAuth: send the secret as basic, or as post.")] = None,
    command: Annotated[str | None, typer.Option(help="For operators: the program that is an MCP server.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The secrets are these variables of --command, one a line.")
    ] = None,
    personal: _Personal = False,
) -> None:
    """Store a credential. The secret is asked for, or read from standard input, and is never an argument."""
    provider = provider or ("http" if host else "mcp" if command is not None else name)
    terms = {"authorize_url": authorize_url, "token_url": token_url, "scopes": scope, "client_auth": client_auth}
    terms = {key: value for key, value in terms.items() if value}
    if sum(map(bool, (username is not None, header, command is not None, client_id))) > 1 or (terms and not client_id):
        raise Invalid(
            "Give only one of --username, --header, --command and --client-id. The other OAuth options need the last."
        )
    if env and command is None:
        raise Invalid("--env names a variable of a program, so give --command too.")
    if any(":" in given or "=" in given for given in header or env or ()):
        option = "--header" if header else "--env"
        raise Invalid(f"{option} takes a name alone. Its value is asked for, to keep it out of your shell's history.")
    body: dict[str, Any] = {"provider": provider, "base_url": base_url, "hosts": host or [], "scope": _scope(personal)}
    if username is not None:
        body |= {"username": username, "password": _secrets([f"Password of {username}"])[0]}
    elif header:
        body["headers"] = dict(zip(header, _secrets([f"Value of {each}" for each in header]), strict=True))
    elif command is not None:
        body["command"] = _words(command)
        body["env"] = env and dict(zip(env, _secrets([f"Value of {each}" for each in env]), strict=True))
    elif client_id:
        body["oauth"] = terms | {"client_id": client_id, "client_secret": _secrets(["Client secret, if any"])[0]}
    else:
        body["api_key"] = _key(name, provider)
    api = connect()
    api.send("PUT", route("credentials", name), body)
    say(f'Stored "{name}" in Vault.')
    if client_id:
        _consent(api, name, personal)


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise Invalid(f"--command cannot be split into words: {str(error).lower()}.") from None
    for word in words:
        with suppress(OSError):
            if word.startswith("~") or ("." in word and not word.startswith("/") and Path(word).exists()):
                say(f'The command starts in an empty folder, without a shell. If "{word}" is a path, give it in full.')
    return words


def _secrets(prompts: list[str]) -> list[str]:
    if _at_terminal():
        return [typer.prompt(inert(prompt), "", hide_input=True, show_default=False, err=True) for prompt in prompts]
    from perdure.graph.reading import unicode_encoding

    content = sys.stdin.buffer.read(100_000) if sys.stdin else b""
    try:
        text = content.decode(unicode_encoding(content))
    except UnicodeError:
        raise Invalid("Standard input is not UTF-8 text, so nothing was stored.") from None
    lines = [line for line in text.replace("\r\n", "\n").split("\n") if line.strip()] or [""]
    if len(lines) != len(prompts):
        raise Invalid(f"Standard input must have one line for each secret: {len(prompts)}, and not {len(lines)}.")
    return lines


def _key(name: str, provider_name: str) -> str:
    from perdure.blocks.registry import installed

    provider = installed().providers.get(provider_name)
    variable = provider.key_variable if provider else None
    offered = variable and _at_terminal() and os.environ.get(variable)
    if offered and typer.confirm(f"Use the key in {variable}?", True, err=True):
        return offered
    key = _secrets([f'Key for "{name}"'])[0].strip()
    if not key and not _at_terminal() and provider and "secret" in provider.needs:
        pipe = f'printf %s "${variable or "KEY"}" | perdure credential set {name}'
        raise Invalid(f"No key came on standard input. Try: {pipe}")
    return key


def offer_keys(api: "Api", graph: str, version: int) -> bool:
    """Offers to store the keys that a graph lacks and the environment has, and says whether it stored any."""
    stored = False
    for need in api.items(f"{route('graphs', graph)}/credentials", version=version):
        name, variable = need["name"], need["key_variable"]
        if need["stored"] or name != need["provider"] or not (variable and os.environ.get(variable)):
            continue
        personal = api.get("/me")["role"] != "owner"
        whom = "your own runs" if personal else "the whole workspace"
        question = f'The graph needs the credential "{name}". Store {variable} at {api.url}, for {whom}?'
        if not (_at_terminal() and sys.stderr.isatty()):
            say(
                f'To store the key in {variable}: printf %s "${variable}" | {need["command"]}{" --personal" * personal}'
            )
        elif typer.confirm(inert(question), True, err=True):
            body = {"provider": name, "api_key": os.environ[variable], "scope": _scope(personal)}
            api.send("PUT", route("credentials", name), body)
            stored = True
    return stored


@credential.command("connect")
def connect_credential(name: str, personal: _Personal = False) -> None:
    """Connect an OAuth credential: print the address at which to consent and, at a terminal, wait for that."""
    _consent(connect(), name, personal)


def _consent(api: "Api", name: str, personal: bool) -> None:
    import webbrowser

    def changed() -> list[str]:
        return [
            c["updated_at"] for c in api.items("/credentials") if (c["name"], c["scope"]) == (name, _scope(personal))
        ]

    before = changed()
    consent = api.send("POST", f"{route('credentials', name)}/connect", query={"scope": _scope(personal)})
    say(f"The service must allow the redirect address {consent['redirect_uri']}. To connect, open:")
    emit(consent["url"])
    if _at_terminal():
        webbrowser.open(consent["url"])
        deadline = time.monotonic() + _CONSENT_SECONDS
        while changed() == before:
            if time.monotonic() > deadline:
                raise Invalid("Nobody consented within 15 minutes.")
            time.sleep(1)
        say("Connected.")


@credential.command("limit")
def limit_credential(
    name: str,
    concurrency: Annotated[int | None, typer.Option(help="Most attempts at once. If unset, no limit.")] = None,
    requests_per_minute: Annotated[int | None, typer.Option(help="Evenly spaced. If unset, no limit.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Lift its limits.")] = False,
    personal: _Personal = False,
) -> None:
    """Limit the steps that use a credential, across all runs and workers."""
    if remove == (concurrency is not None or requests_per_minute is not None):
        raise Invalid("Give --concurrency, --requests-per-minute or both, or else --remove.")
    body = {"concurrency": concurrency, "requests_per_minute": requests_per_minute}
    connect().send("PUT", f"{route('credentials', name)}/limits", body, {"scope": _scope(personal)})
    say(f'Set the limits of "{name}".')


@credential.command("list")
def list_credentials(as_json: AsJson = False) -> None:
    """List the workspace's credentials and your own, without their secrets."""
    columns = {
        **{name: name for name in ("name", "provider", "scope", "kind")},
        "status": lambda c: c["status"].replace("_", " "),
        "for": lambda c: c["base_url"] or ", ".join(c["hosts"]),
        "changed": lambda c: moment(c["updated_at"]),
    }
    emit_list(connect().items("/credentials"), as_json, columns, "No credential is stored.")


@credential.command("remove")
def remove_credential(name: str, personal: _Personal = False) -> None:
    """Delete a credential and its secret."""
    connect().send("DELETE", route("credentials", name), query={"scope": _scope(personal)})
    say(f'Removed "{name}".')
