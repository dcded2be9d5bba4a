"""Commands for members, keys and the audit log, and for operators' workspaces and tiers."""

from typing import Annotated, Any

import typer

from perdure.cli.connection import connect, full_id, route
from perdure.cli.output import AsJson, emit, emit_json, emit_list, moment, say

app = typer.Typer()
member = typer.Typer(help="Invite, list and remove the workspace's users.", no_args_is_help=True)
key = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)
workspace = typer.Typer(help="For operators: create and list workspaces.", no_args_is_help=True)
tier = typer.Typer(help="For operators: set the rates and limits of workspaces.", no_args_is_help=True)
for _name, _group in {"member": member, "key": key, "workspace": workspace, "tier": tier}.items():
    app.add_typer(_group, name=_name)

_ROLES = "viewer, approver, editor or owner."
_NO_TIER = "none"
_TIER = f"With {_NO_TIER}, its own owners keep its books."


def _columns(*names: str) -> dict[str, object]:
    return {name.replace("_", " "): name for name in names}


@app.command()
def whoami(as_json: AsJson = False) -> None:
    """Show whose key is in use, and what it may do."""
    me = connect().get("/me")
    text = f"{me['name']}, {me['role']} in {me['workspace']}. Scopes: {', '.join(me['scopes'])}."
    emit_json(me) if as_json else emit(text)


@member.command("invite")
def invite_member(
    name: Annotated[str, typer.Argument(help="A name, or an e-mail address.")],
    role: Annotated[str | None, typer.Option(help=f"{_ROLES} If unset, approver.")] = None,
) -> None:
    """Print a link with which a person joins the workspace, and signs in."""
    invitation = connect().post("/invitations", {"name": name, "role": role})
    say(f"Give this to {name} alone. It works once, until {moment(invitation['expires_at'])}.")
    emit(invitation["url"])


@member.command("add")
def add_member(
    name: str, role: Annotated[str | None, typer.Option(help=f"{_ROLES} If unset, theirs, or approver.")] = None
) -> None:
    """Add a user or a program, and print their new API key. They use it as PERDURE_API_KEY."""
    emit(connect().post("/members", {"name": name, "role": role})["key"])


@member.command("list")
def list_members(as_json: AsJson = False) -> None:
    """List the users and their roles."""
    columns = _columns("name", "role") | {"signs in": lambda found: "yes" if found["signs_in"] else "keys only"}
    emit_list(connect().items("/members"), as_json, columns, "")


@member.command("invitations")
def list_invitations(as_json: AsJson = False) -> None:
    """List the invitations that are open."""
    columns = _columns("id", "name", "role", "invited_by") | {"until": lambda found: moment(found["expires_at"])}
    emit_list(connect().items("/invitations"), as_json, columns, "No invitation is open.")


@member.command("uninvite")
def withdraw_invitation(invitation: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Withdraw an invitation."""
    api = connect()
    api.send("DELETE", route("invitations", full_id(api, invitation, "/invitations")))
    say("Withdrawn.")


@member.command("role")
def change_role(name: str, role: Annotated[str, typer.Argument(help=_ROLES)]) -> None:
    """Change a user's role."""
    connect().send("PATCH", route("members", name), {"role": role})
    say(f'"{name}" has the role {role}.')


@member.command("reset")
def reset_password(name: str) -> None:
    """For operators: print a link with which a user chooses a new password."""
    emit(connect().post(f"{route('users', name)}/reset")["url"])


@member.command("remove")
def remove_member(name: str) -> None:
    """Remove a user, with their keys and their own credentials."""
    connect().send("DELETE", route("members", name))
    say(f'Removed "{name}".')


@key.command("create")
def create_key(
    name: Annotated[str, typer.Argument(help="What it is for.")],
    scope: Annotated[
        list[str] | None,
        typer.Option(help="read, approve, run, graphs, credentials, keys, credits, members or admin. If unset, all."),
    ] = None,
    expires_in: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 12h or 90d.")] = None,
) -> None:
    """Print a new key of your own. It is not shown again."""
    scopes = [part.strip() for given in scope or () for part in given.split(",")] or None
    emit(connect().post("/keys", {"name": name, "scopes": scopes, "expires_in": expires_in})["key"])


@key.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List your keys or, for an owner, all of the workspace's."""
    columns = _columns("id", "name", "user", "ending") | {
        "scopes": lambda found: ", ".join(found["scopes"] or ["all"]),
        "last used": lambda found: moment(found["last_used_at"]),
        "ends": lambda found: "revoked" if found["revoked_at"] else moment(found["expires_at"]),
    }
    emit_list(connect().items("/keys"), as_json, columns, "There is no key.")


@key.command("revoke")
def revoke_key(key: Annotated[str, typer.Argument(metavar="ID", help="As `perdure key list` gives it.")]) -> None:
    """Revoke a key."""
    api = connect()
    api.send("DELETE", route("keys", full_id(api, key, "/keys")))
    say("Revoked.")


@app.command()
def audit(
    action: Annotated[str | None, typer.Option(help="Such as sign-in, approval or credential.used.")] = None,
    actor: Annotated[str | None, typer.Option(help="Only what this user did.")] = None,
    subject: Annotated[str | None, typer.Option(help="Only what concerns this name or id.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List sign-ins, decisions, uses of credentials and changes, newest first."""
    page = connect().get("/audit", action=action, actor=actor, subject=subject, limit=limit)
    columns = {"when": lambda entry: moment(entry["at"])} | _columns("actor", "action", "subject") | {"": _details}
    emit_json(page) if as_json else emit_list(page["items"], False, columns, "There are no such entries.")


def _details(entry: Any) -> str:
    return ", ".join(f"{name} {value}" for name, value in entry["details"].items() if name != "digest")[:100]


@workspace.command("create")
def create_workspace(
    name: str,
    owner: Annotated[str, typer.Option(help="The name or e-mail address of its first owner.")],
    tier: Annotated[str, typer.Option(help=_TIER)] = "standard",
) -> None:
    """Create a workspace with no credit, and print a key for its owner."""
    made = connect().post("/workspaces", {"name": name, "owner": owner, "tier": None if tier == _NO_TIER else tier})
    say(f"{owner} signs in through {made['invitation']}")
    say(f"It has no credit yet: perdure credits grant CREDITS --workspace {name}")
    emit(made["key"])


@workspace.command("list")
def list_workspaces(as_json: AsJson = False) -> None:
    """List the workspaces."""
    emit_list(connect().items("/workspaces"), as_json, _columns("name", "tier"), "")


@workspace.command("tier")
def move_workspace(name: str, tier: Annotated[str, typer.Argument(help=_TIER)]) -> None:
    """Move a workspace to another tier."""
    connect().send("PATCH", route("workspaces", name), {"tier": None if tier == _NO_TIER else tier})
    say(f'Moved "{name}".')


@tier.command("set")
def set_tier(
    name: str,
    rate: Annotated[float, typer.Option(help="What every price is multiplied by.")] = 1,
    concurrent_runs: Annotated[int | None, typer.Option(help="If unset, no limit.")] = None,
    requests_per_minute: Annotated[int | None, typer.Option(help="If unset, no limit.")] = None,
) -> None:
    """Create a tier, or replace all its terms."""
    terms = {"rate": rate, "concurrent_runs": concurrent_runs, "requests_per_minute": requests_per_minute}
    connect().send("PUT", route("tiers", name), terms)
    say(f'Set the tier "{name}".')


@tier.command("list")
def list_tiers(as_json: AsJson = False) -> None:
    """List the tiers."""
    columns = _columns("name", "rate", "concurrent_runs", "requests_per_minute")
    emit_list(connect().items("/tiers"), as_json, columns, "There is no tier.")


@tier.command("remove")
def remove_tier(name: str) -> None:
    """Remove a tier that no workspace is on."""
    connect().send("DELETE", route("tiers", name))
    say(f'Removed the tier "{name}".')
