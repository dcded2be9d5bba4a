"""Asks the person at the terminal for an approval."""

import select
import sys
from collections.abc import Callable

from perdure.cli.files import pairs, typed
from perdure.cli.output import as_text, inert, moment, say
from perdure.client.api import Api
from perdure.errors import Invalid, PerdureError
from perdure.graph import paths
from perdure.graph.edits import misfits
from perdure.graph.values import Json, shown


class _Overtaken(Exception):
    """The question was answered elsewhere, or nobody is there to answer it."""


def edited(data: Json, changes: list[str]) -> Json:
    """Data with each PATH=VALUE applied. Text stays text; anything else is read as JSON."""
    for key, text in pairs(changes, "--set").items():
        try:
            path = paths.parse(key) if key not in ("", ".") else ()
            data = paths.overlay(data, path, text if isinstance(paths.select(data, path), str) else typed(text))
        except paths.PathError as error:
            raise Invalid(f"{shown(key)} cannot be changed: {str(error).rstrip('.')}.") from None
    return data


def ask(api: Api, approval: Json) -> None:
    """Returns once the approval is decided, here or elsewhere, or the person leaves it for later."""
    route, data = f"/approvals/{approval['id']}", approval["data"]

    def overtaken() -> bool:
        now = api.get(route)
        return bool(now["status"] != "pending" or now["digest"] != approval["digest"])

    say(f"\n{approval['title'] or 'Approve?'}  [{approval['node']}]")
    if approval["expires_at"]:
        say(f"Expires at {moment(approval['expires_at'])}.")
    choices = "[a]pprove, [r]eject, " + "[e]dit, " * approval["editable"] + "approve [all] of this node, or [l]ater? "
    while True:
        say(as_text(data) if not isinstance(data, str) else shown(data, len(data) * 6 + 2))
        try:
            match _line(choices, overtaken).lower():
                case "a" | "approve" | "all" as word:
                    edit = {} if data is approval["data"] else {"data": data}
                    api.post(
                        f"{route}/decision",
                        {"approve": True, "digest": approval["digest"], "rest": word == "all", **edit},
                    )
                    return
                case "r" | "reject":
                    api.post(f"{route}/decision", {"approve": False, "comment": _line("Why? ", overtaken)})
                    return
                case "e" | "edit" if approval["editable"]:
                    lead = "" if isinstance(data, dict | list) else ".="
                    new = edited(data, [lead + _line("New value: " if lead else "Change (PATH=VALUE): ", overtaken)])
                    for problem in misfits(approval["original_data"], new):
                        raise Invalid(problem.message)
                    data = new
                case "l" | "later":
                    say(f"Decide it with `perdure approve {approval['id'][:8]}`, or with `reject`.")
                    say("This goes on following the run. Ctrl-C leaves it waiting.")
                    return
        except _Overtaken:
            now = api.get(route)
            by = f" by {now['decided_by']}" if now["decided_by"] else ""
            say("" if now["status"] == "pending" else f"\nMeanwhile it was {now['status']}{by}.")
            return
        except PerdureError as error:
            say(error.message)
            if error.status != 422:
                return


def _line(prompt: str, overtaken: Callable[[], bool]) -> str:
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the data was shown is no answer to it.
    sys.stderr.write(inert(prompt))
    sys.stderr.flush()
    while not select.select([sys.stdin], [], [], 1)[0]:
        if overtaken():
            raise _Overtaken
    if not (line := sys.stdin.readline()):
        raise _Overtaken
    return line.strip()
