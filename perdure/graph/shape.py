"""Checks a document's shape. Malformed parts are reported and left out, so that the rest can still be checked."""

import json
from contextlib import suppress

from pydantic import ValidationError

from perdure.graph import model
from perdure.graph.explain import Finding, findings, suggest
from perdure.graph.paths import Path, PathError, overlap, select
from perdure.graph.report import Report
from perdure.graph.values import Json, flaw, shown

MAX_NODES = 2000

_STAND_INS: dict[str | int, Json] = {"format": model.FORMAT, "name": "unnamed", "nodes": {}, "block": ""}
_MISSING_HINTS: dict[str | int, str] = {
    "format": f'Start the file with "format: {model.FORMAT}".',
    "name": 'Add a line such as "name: my-graph".',
    "block": "Name the block that this runs. `perdure blocks` lists them.",
    "source": "Name where the value comes from, such as source: node.pin.",
}
_ANY_WIRE = {"": model.Wire}
_ACTION = {"from": {"*": _ANY_WIRE}, "retry": {"": model.Retry}}
_NODE = {
    "": model.Node,
    **_ACTION,
    "after": {"*": _ANY_WIRE, "": model.Wire},
    "parameters": {"*": {"": model.Input}},
    "approval": {"": model.Approval},
    "undo": {"": model.Action, **_ACTION},
}
_BODY = {"": model.Body, "inputs": {"*": {"": model.Input}}, "nodes": {"*": _NODE}, "outputs": {"*": _ANY_WIRE}}
_PARTS: Json = {**_BODY, "": model.Graph, "graphs": {"*": _BODY}, "settings": {"": model.Settings}}


def shaped(data: Json, report: Report) -> model.Graph | None:
    """The well-formed part of a document, or None if there is nothing more to check."""
    if not isinstance(data, dict):
        message = "The file is empty." if data is None else f"A graph is an object, but this is {shown(data)}."
        report.add((), "invalid-value", message, "A graph has the keys format, name and nodes.")
        return None
    if reason := flaw(data):
        report.add((), "invalid-value", f"The graph {reason}.", "Correct the value.")
        return None
    if (count := _node_count(data)) > MAX_NODES:
        message = f"The graph has {count:,} nodes; the limit is {MAX_NODES:,}."
        report.add(("nodes",), "too-large", message, "Repeat work with flow.each instead of copying nodes.")
        return None
    while not report.full:
        try:
            return model.Graph.model_validate(data)
        except ValidationError as error:
            found = list(findings(error.errors(), data))
        for finding in found:
            if not report.full and not any(overlap(part, finding.path) for part in report.damaged):
                report.add(finding.path, finding.code, finding.message, _hint(finding))
        before, data = data, json.loads(json.dumps(data))  # A copy in which aliases share nothing.
        for finding in reversed(found):
            report.damaged.add(_leave_out(data, finding))
        if data == before and not any(finding.path[-1:] == ("format",) for finding in found):
            break
    return None


def _node_count(data: dict[str, Json]) -> int:
    graphs = data.get("graphs")
    bodies = [data, *(graphs.values() if isinstance(graphs, dict) else ())]
    return sum(len(body["nodes"]) for body in bodies if isinstance(body, dict) and isinstance(body.get("nodes"), dict))


def _hint(finding: Finding) -> str:
    if finding.code == "missing-key":
        return _MISSING_HINTS.get(finding.path[-1], finding.hint)
    if finding.code != "unknown-key":
        return finding.hint
    parts = _PARTS
    for key in finding.path[:-1]:
        parts = parts.get(key) or parts["*"]
    keys = [field.alias or name for name, field in parts[""].model_fields.items()]
    return suggest(finding.path[-1], keys, "The keys here are")


def _leave_out(data: Json, finding: Finding) -> Path:
    """Removes a malformed part, or gives it a stand-in where the model needs one or others may refer to it."""
    path = finding.path
    needed = finding.code == "missing-key"
    if needed and path[-1] not in _STAND_INS:
        path, needed = path[:-1], False
    with suppress(PathError, LookupError):
        holder, key = select(data, path[:-1]), path[-1]
        section = path[2:-1] if path[0] == "graphs" and len(path) > 2 else path[:-1]
        if needed:
            holder[key] = _STAND_INS[key]
        elif section in (("nodes",), ("inputs",), ("graphs",)):
            holder[key] = {}
        else:
            del holder[key]
    return finding.path
