"""Commands for the workspace's files, its memories and its kept values."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connection import connect, full_id, route
from perdure.cli.output import AsJson, emit, emit_json, emit_list, moment, say
from perdure.errors import Invalid, PerdureError

if TYPE_CHECKING:
    from perdure.client.api import Api

app = typer.Typer()
file = typer.Typer(help="Upload, download, list and delete the workspace's files.", no_args_is_help=True)
memory = typer.Typer(help="See and forget what runs have remembered.", no_args_is_help=True)
store = typer.Typer(help="See and clear the values that runs keep under keys.", no_args_is_help=True)
for _name, _group in (("file", file), ("memory", memory), ("store", store)):
    app.add_typer(_group, name=_name)

_Scope = Annotated[str | None, typer.Option(help="user (your own), graph, run or workspace.")]
_Graph = Annotated[str | None, typer.Option(help="The scope of this graph.")]
_Run = Annotated[str | None, typer.Option(help="The scope of this run.")]
_Tags = Annotated[list[str] | None, typer.Option("--tag", help="Only those with this tag.")]
_All = Annotated[bool, typer.Option("--all", help="All that the scope holds.")]


@file.command()
def put(
    source: Annotated[Path, typer.Argument(help="A file here; - reads standard input.")],
    path: Annotated[str, typer.Argument(help="Its path in the workspace. After a final /, its name is added.")] = "",
    as_json: AsJson = False,
) -> None:
    """Upload a file, in place of any that has the path."""
    from perdure.cli import files
    from perdure.graph.inputs import MAX_FILE_BYTES

    if not path or path.endswith("/"):
        if str(source) == "-":
            raise Invalid("Give the path to store standard input under.")
        path += source.name
    with files.about(source):
        content = files.content(source, MAX_FILE_BYTES)
    stored = connect().send("PUT", _at(path), content)
    emit_json(stored) if as_json else say(f"Stored {stored['path']}, {stored['size']:,} bytes.")


@file.command()
def get(
    path: Annotated[str, typer.Argument(metavar="PATH|FILE", help="A path, or the `file` of a run's reference.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="In place of standard output.")] = None,
) -> None:
    """Download a file."""
    api = connect()
    try:
        content = b"".join(api.download(_at(path)))
    except PerdureError as error:
        if error.status != 404 or not re.fullmatch(r"[0-9a-f]{64}", path):
            raise
        content = b"".join(api.download(route("contents", path)))
    if output and str(output) != "-":
        try:
            output.write_bytes(content)
        except OSError as error:
            raise Invalid(f"{output} cannot be written: {error.strerror}.") from None
    elif sys.stdout.isatty():
        emit(content.decode(errors="replace"))
    else:
        sys.stdout.buffer.write(content)


@file.command("list")
def list_files(
    prefix: Annotated[str, typer.Argument(help="Only paths that begin so.")] = "", as_json: AsJson = False
) -> None:
    """List the files that have a path."""
    columns = {"path": "path", "bytes": lambda f: f"{f['size']:,}", "updated": lambda f: moment(f["updated_at"])}
    emit_list(connect().items("/files", prefix=_sendable(prefix)), as_json, columns, "There is no such file yet.")


@file.command()
def delete(path: str) -> None:
    """Delete a file. Unfinished runs that already have it can still read it."""
    connect().send("DELETE", _at(path))
    say(f"Deleted {path}.")


@file.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Spare newer ones; 0s spares none.")] = "30d",
) -> None:
    """Delete the files without a path that ended runs were given or made."""
    freed = connect().post("/storage/prune", {"older_than": older_than})
    say(f"Files deleted: {freed['count']:,}, with {freed['bytes']:,} bytes. Those newer than {older_than} stay.")


@file.command()
def quota(
    workspace: Annotated[str | None, typer.Option(help="For operators: the workspace to show or change.")] = None,
    size: Annotated[str | None, typer.Option("--bytes", metavar="N|default", help="The most bytes.")] = None,
    count: Annotated[str | None, typer.Option(metavar="N|default", help="The most files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how much of the quota is used, or set it."""
    given = {name: text for name, text in {"bytes": size, "count": count}.items() if text is not None}
    if not all(re.fullmatch(r"default|[0-9]{1,18}", text) for text in given.values()) or (given and not workspace):
        raise Invalid("To set a quota, give --workspace, and for --bytes and --count a whole number or `default`.")
    limits = {name: None if text == "default" else int(text) for name, text in given.items()}
    api = connect()
    used = api.send("PUT", f"{route('workspaces', workspace)}/file-quota", limits) if workspace else api.get("/storage")
    text = "{bytes:,} of {max_bytes:,} bytes, and {count:,} of {max_count:,} files."
    emit_json(used) if as_json else emit(text.format(**used))


@memory.command("list")
def list_memories(
    scope: _Scope = None, graph: _Graph = None, run: _Run = None, tags: _Tags = None, as_json: AsJson = False
) -> None:
    """List memories, newest first."""
    api = connect()
    found = api.items("/memories", **_choice(api, scope, graph, run), tag=tags and list(map(_sendable, tags)))
    columns = {"id": "id", "scope": _place, "tags": lambda m: ", ".join(m["tags"]), "text": lambda m: _cut(m["text"])}
    emit_list(found, as_json, columns, "Nothing is remembered there.")


@memory.command()
def forget(
    memory_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="One memory.")] = None,
    scope: _Scope = None,
    graph: _Graph = None,
    run: _Run = None,
    tags: _Tags = None,
    everything: _All = False,
) -> None:
    """Forget one memory, or those of a scope."""
    if [memory_id is not None, bool(tags), everything].count(True) != 1:
        raise Invalid("Give one of a memory's id, --tag and --all.")
    api, count = connect(), 1
    if memory_id is None:
        body = _choice(api, scope, graph, run) | {"tags": tags or [], "all": everything}
        count = api.post("/memories/forget", body)["count"]
    else:
        api.send("DELETE", route("memories", full_id(api, memory_id, "/memories")))
    say(f"Memories forgotten: {count:,}.")


@store.command("list")
def list_values(scope: _Scope = None, graph: _Graph = None, run: _Run = None, as_json: AsJson = False) -> None:
    """List keys and their values."""
    api = connect()
    found = sorted(api.items("/store", **_choice(api, scope, graph, run)), key=lambda v: (_place(v), v["key"]))
    columns = {
        "scope": _place,
        "key": lambda v: _cut(v["key"], 100),
        "value": lambda v: _cut(json.dumps(v["value"], ensure_ascii=False)),
        "expires": lambda v: moment(v["expires_at"]),
    }
    emit_list(found, as_json, columns, "Nothing is kept there.")


@store.command()
def clear(
    key: Annotated[str | None, typer.Argument(help="One key.")] = None,
    scope: _Scope = None,
    graph: _Graph = None,
    run: _Run = None,
    everything: _All = False,
) -> None:
    """Delete one key of a scope, or all of them."""
    if everything == (key is not None):
        raise Invalid("Give either a key or --all.")
    api = connect()
    cleared = api.post("/store/clear", _choice(api, scope, graph, run) | {"key": key, "all": everything})
    say(f"Keys deleted: {cleared['count']:,}.")


def _at(path: str) -> str:
    return route("files", _sendable(path))


def _sendable(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise Invalid(f"{text!a} is not valid UTF-8. Give another name.")
    return text


def _choice(api: "Api", scope: str | None, graph: str | None, run: str | None) -> dict[str, Any]:
    return {"scope": scope, "graph": graph and _sendable(graph), "run": run and full_id(api, run)}


def _place(item: Any) -> str:
    return f"{item['scope']} {item['holder']}".strip()


def _cut(text: str, most: int = 70) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
