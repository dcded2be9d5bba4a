"""Writes to the terminal. Results go to standard output, and all else to standard error.

Text from a run is data: whatever in it could steer a terminal, and so disguise what is shown, is spelled out.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from perdure.errors import PerdureError, Problem

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]

_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    return _STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    sys.stderr.write(inert(text) + "\n")


def emit(text: str) -> None:
    sys.stdout.write((inert(text) if sys.stdout.isatty() else text).removesuffix("\n") + "\n")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    return json.dumps(value, indent=2, ensure_ascii=not unicode, default=str)


def emit_json(value: Any) -> None:
    emit(_json(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    cells = [[inert(" ".join(str("" if cell is None else cell).split())) for cell in row] for row in rows]
    if not cells:
        say(empty)
        return
    cells.insert(0, [name.upper() for name in header])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    emit("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def emit_list(items: Iterable[Any], as_json: bool, columns: Mapping[str, object], empty: str) -> None:
    """Each column is a key of the items, or a function of one."""
    if as_json:
        emit_json({"items": list(items), "next_cursor": None})
    else:
        table(
            list(columns),
            ([get(item) if callable(get) else item[get] for get in columns.values()] for item in items),
            empty,
        )


def moment(stamp: str | None) -> str:
    from datetime import datetime

    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S %Z}" if stamp else ""


def amount(credits: float) -> str:
    return f"{credits:,.6f}".rstrip("0").rstrip(".")


def problem_lines(problems: Iterable[Problem]) -> str:
    lines = []
    for problem in problems:
        place = ", ".join(filter(None, (f"line {problem.line}" if problem.line else "", problem.path)))
        lead = ("warning: " if problem.severity == "warning" else "") + (f"{place}: " if place else "")
        lines += [f"  {lead}{problem.message} [{problem.code}]", *([f"    {problem.hint}"] if problem.hint else [])]
    return "\n".join(lines)


def headline(subject: str, problems: Sequence[Problem]) -> str:
    return f"{subject} has {len(problems)} problem{'s' * (len(problems) != 1)}:"


def complain(error: PerdureError, *, as_json: bool) -> None:
    if as_json:
        emit_json({"code": error.code, "message": error.message, "problems": [asdict(p) for p in error.problems]})
    if error.problems:
        lead = error.message if error.message.endswith(":") else headline("The request", error.problems)
        say(f"{lead}\n{problem_lines(error.problems)}")
    else:
        say(f"Error: {error.message}")
