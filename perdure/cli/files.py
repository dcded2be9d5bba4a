"""Reads what a command is given: graph files, input files, and KEY=VALUE pairs."""

import base64
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from perdure.cli.output import headline
from perdure.errors import Invalid, PerdureError, Problem
from perdure.graph import plan, reading
from perdure.graph.compiler import Compiled, compile_graph
from perdure.graph.inputs import MAX_FILE_BYTES, bind
from perdure.graph.values import Json, flaw, shown


def content(path: Path, most: int = reading.MAX_BYTES) -> bytes:
    """At most one byte past the limit is read, which is enough for it to be refused. "-" is standard input."""
    try:
        if str(path) == "-":
            return sys.stdin.buffer.read(most + 1)
        with path.open("rb") as file:
            return file.read(most + 1)
    except (OSError, ValueError) as error:
        message = f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."
        raise Invalid(message, problems=[Problem("unreadable", "", message, "Check the path.")]) from None


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Names the file that any problems found are in."""
    try:
        yield
    except PerdureError as error:
        if error.problems:
            error.message = headline(str(subject), error.problems)
        raise


def checked(file: bytes) -> Compiled:
    from perdure.blocks.registry import installed

    return compile_graph(reading.read(file), installed())


def data_file(path: Path) -> Json:
    with about(path):
        document = reading.read(content(path))
        if document.problems:
            raise Invalid("", problems=document.problems)
    return document.data


def declared_inputs(document: reading.Document) -> dict[str, plan.Input]:
    from perdure.graph.report import Report
    from perdure.graph.shape import shaped

    report = Report(document)
    if (graph := shaped(document.data, report)) is None or report.failed:
        raise Invalid("", problems=report.problems)
    return {name: plan.Input(spec.type, spec.required, spec.default) for name, spec in graph.inputs.items()}


def pairs(given: list[str], option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not equals:
            raise Invalid(f"{option} {shown(pair)} has no value. Write {option} KEY=VALUE.")
        if key in found:
            raise Invalid(f"{option} gives {shown(key)} twice. Remove one.")
        found[key] = value
    return found


def typed(text: str, type_name: str = "any") -> Json:
    """Text as the value of a declared type. What does not parse stays text, for the type check to refuse."""
    if type_name in ("string", "file"):
        return text
    try:
        value = json.loads(text) if type_name == "any" else reading.read(text.encode()).data
    except (ValueError, RecursionError, Invalid):
        return text
    return text if flaw(value) or not text.strip() else value


def run_inputs(
    declared: Mapping[str, plan.Input],
    given: list[str],
    inputs_file: Path | None,
    graph_file: Path | None,
    *,
    whole: bool = True,
) -> dict[str, Json]:
    """The inputs for a run, with files read in. A path is relative to wherever it was written."""
    inputs: dict[str, Json] = {}
    folders: dict[str, Path] = {}
    if inputs_file:
        data = data_file(inputs_file)
        if not isinstance(data, dict | None):
            raise Invalid(f"{inputs_file} must hold an object of input names and values, not {shown(data)}.")
        inputs = dict(data or {})
        folders = dict.fromkeys(inputs, inputs_file.parent)
    for name, text in pairs(given, "-i").items():
        inputs[name], folders[name] = typed(text, declared[name].type if name in declared else "string"), Path()
    for name, spec in declared.items():
        if spec.type == "file" and isinstance(inputs.get(name), str) and inputs[name].startswith("workspace:"):
            inputs[name] = {"path": inputs[name].removeprefix("workspace:")}
        elif spec.type == "file" and isinstance(inputs.get(name), str):
            inputs[name] = _file(name, folders[name] / Path(inputs[name]).expanduser())
        elif spec.type == "file" and name not in inputs and isinstance(spec.default, str) and graph_file:
            inputs[name] = _file(name, _beside(graph_file, spec.default, name))
    if problems := [p for p in bind(declared, inputs)[1] if whole or p.code != "missing-input"]:
        hint = " On the command line, an input is given as -i NAME=VALUE."
        problems = [Problem(p.code, p.path, p.message, p.hint + hint * (p.code == "missing-input")) for p in problems]
        raise Invalid(headline("The input", problems), problems=problems)
    return inputs


def _beside(graph_file: Path, default: str, name: str) -> Path:
    """A graph from someone else must not be able to help itself to the files of whoever runs it."""
    folder = graph_file.resolve().parent
    parts = Path(default).parts
    if (
        "\0" in default
        or any(part.startswith(".") for part in parts)
        or not (folder / default).resolve().is_relative_to(folder)
    ):
        raise Invalid(
            f"The default of {shown(name)} is hidden or outside the graph's folder. Give it with -i {name}=PATH."
        )
    return folder / default


def _file(name: str, path: Path) -> dict[str, str]:
    with about(f"The input {shown(name)}"):
        data = content(path, MAX_FILE_BYTES)
    if len(data) > MAX_FILE_BYTES:
        raise Invalid(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB, the limit for a file. Split it.")
    return {"name": path.name.encode(errors="replace").decode(), "base64": base64.b64encode(data).decode()}
