"""Shows a run's progress on standard error: a live line for each node on a terminal, and a log elsewhere."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from perdure.cli.output import inert, say
from perdure.graph.values import Json

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_LOGGED_PER_NODE = 3
_MARKS = {
    "running": ("▸", "cyan"),
    "retrying": ("↻", "yellow"),
    "waiting": ("…", "yellow"),
    "failed": ("✗", "red"),
    "outcome_unknown": ("?", "red"),
    "completed": ("✓", "green"),
    "cancelled": ("-", "dim"),
    "skipped": ("-", "dim"),
}
_STATES = {"started": "running", "progress": "running", "resolved": "running"}


@dataclass
class _Node:
    open: dict[str, str] = field(default_factory=dict)
    ended: Counter[str] = field(default_factory=Counter)
    note: str = ""
    logged: Counter[str] = field(default_factory=Counter)

    @property
    def state(self) -> str:
        present = {*self.open.values(), *self.ended}
        return next(state for state in _MARKS if state in present)


class Progress:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._live: Live | None = None
        self._interactive = sys.stderr.isatty()

    def take(self, event: Json) -> None:
        subject, _, what = event["type"].partition(".")
        if what == "tokens" and self._interactive and (talking := self._nodes.get(_label(event["step"]))):
            talking.note = (talking.note + event["data"]["text"])[-69:]
        if subject != "step" or (state := _STATES.get(what, what)) not in _MARKS:
            return
        node = self._nodes.setdefault(_label(event["step"]), _Node())
        if state in ("running", "retrying", "waiting"):
            node.open[event["step"]] = state
        else:
            node.open.pop(event["step"], None)
            node.ended[state] += 1
        if (note := _note(what, event["data"])) or not node.ended["failed"]:
            node.note = note
        node.ended += Counter()
        if self._interactive:
            self._show()
            return
        node.logged[what] += 1
        if what == "progress" and (count := node.logged[what]) & (count - 1):
            return
        if what == "progress" or node.logged[what] <= _LOGGED_PER_NODE:
            say(f"  {_label(event['step'])}: {state} {note}".rstrip())

    def stop(self, *, final: bool = False) -> None:
        """Leaves the terminal to others. The next event brings the display back."""
        if self._live:
            self._live.stop()
            self._live = None
        for name, node in self._nodes.items() if final and not self._interactive else ():
            if node.ended.total() > _LOGGED_PER_NODE:
                say(f"  {name}: {_counts(node)} in all")

    def _show(self) -> None:
        if self._live is None:
            from rich.console import Console
            from rich.live import Live

            self._live = Live(console=Console(stderr=True), get_renderable=self._render, refresh_per_second=10)
            self._live.start()

    def _render(self) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 1))
        for name, node in list(self._nodes.items()):
            if node.open or node.ended:
                mark, colour = _MARKS[node.state]
                detail = _counts(node) if node.ended.total() + len(node.open) > 1 else node.state
                note = Text(" ".join(inert(node.note).split())[:70], "dim")
                grid.add_row(Text(f"  {mark}", colour), Text(name), Text(f" {detail}", colour), note)
        return grid


def _label(step: str) -> str:
    """`all:1:3.pay:2:undo` is shown as `all/pay (undo)`."""
    step = re.sub(r"\.(turn|tools)-([^.:]*)$", r".\1:1", step)
    names, last = [part.partition(":")[0] for part in step.split(".")], step.rpartition(":")[2]
    return "/".join(names) + ("" if last.isdecimal() else f" ({last})")


def _counts(node: _Node) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in (node.ended + Counter(list(node.open.values()))).items())


def _note(what: str, data: dict[str, Json]) -> str:
    if what == "progress":
        return f"{data['done']:,} of {data['total']:,} done" + (
            f", {data['failed']:,} failed" if data["failed"] else ""
        )
    if error := data.get("error"):
        return f"({error['message']})"
    return f"for {data['reason']}" if "reason" in data else "(reused)" if data.get("reused") else ""
