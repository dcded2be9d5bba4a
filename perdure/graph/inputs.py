"""Binds given values to a graph's declared inputs."""

from collections.abc import Mapping

from perdure.errors import Problem
from perdure.graph.explain import suggest
from perdure.graph.paths import show
from perdure.graph.plan import INPUTS, Input
from perdure.graph.values import Json, flaw, kind_of, shown, spoken

MAX_FILE_BYTES = 50_000_000


def fits(value: Json, type_name: str) -> bool:
    kind = kind_of(value)
    match type_name:
        case "any":
            return True
        case "number":
            return kind in ("number", "integer")
        case "integer":
            return kind == "integer" or (kind == "number" and value.is_integer())
        case "file" if kind == "object" and value.keys() == {"path"}:
            return isinstance(value["path"], str)
        case "file":
            return kind == "object" and isinstance(value.get("name"), str) and ("file" in value or "base64" in value)
        case _:
            return kind == type_name


def bind(declared: Mapping[str, Input], given: Mapping[str, Json]) -> tuple[dict[str, Json], list[Problem]]:
    """The value of every input, defaults filled in, and all that is wrong with the given ones."""
    values: dict[str, Json] = {}
    problems: list[Problem] = []

    def report(name: str, code: str, message: str, hint: str) -> None:
        problems.append(Problem(code, show((INPUTS, name.encode(errors="replace").decode())), message, hint))

    for name in given:
        if name not in declared:
            hint = suggest(name, declared, "Its inputs are")
            report(name, "unknown-input", f"The graph has no input {shown(name)}.", hint)
    for name, spec in declared.items():
        value = given.get(name, spec.default)
        wanted = "a value" if spec.type == "any" else spoken(spec.type)
        if spec.type == "file":
            wanted += ': a path on the command line, or {"name": ..., "base64": ...} in the API'
        # A file's default is a path beside the graph file, which only the command line can read.
        if name not in given and (spec.required or (spec.type == "file" and isinstance(value, str))):
            report(name, "missing-input", f"The input {shown(name)} is missing.", f"Give {wanted}.")
        elif reason := flaw(value):
            report(name, "invalid-value", f"The input {shown(name)} {reason}.", "Correct the value.")
        elif value is None and not spec.required and spec.default is None:
            values[name] = None
        elif fits(value, spec.type):
            values[name] = int(value) if spec.type == "integer" else value
        else:
            report(name, "invalid-value", f"The input {shown(name)} cannot be {shown(value)}.", f"Give {wanted}.")
    return values, problems
