"""Describes a block class to the compiler and to forms."""

from collections.abc import Iterator, Set
from functools import partial

from pydantic import ValidationError
from pydantic_core import to_json

from perdure.blocks.block import Block, Mark, marked
from perdure.blocks.failures import BlockError
from perdure.blocks.templates import check_template
from perdure.graph.catalog import BlockSpec
from perdure.graph.explain import Finding, findings
from perdure.graph.paths import Path, overlap
from perdure.graph.plan import ERROR, Lane
from perdure.graph.values import Json

_ERROR_PIN = {
    "description": "Why the step failed. Wiring this pin handles the failure.",
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("code", "message", "node")},
    "additionalProperties": False,
}


_specs: dict[type[Block], BlockSpec] = {}


def spec_of(block: type[Block]) -> BlockSpec:
    if block not in _specs:
        _specs[block] = _describe(block)
    return _specs[block]


def _describe(block: type[Block]) -> BlockSpec:
    streams, branches = marked(block.Output, Mark.STREAM), marked(block.Output, Mark.BRANCH)
    outputs = block.Output.model_json_schema(mode="serialization")
    outputs.pop("required", None)
    for pin, schema in outputs["properties"].items():
        schema.update({"x-stream": True} if pin in streams else {"x-branch": True} if pin in branches else {})
    outputs["properties"][ERROR] = _ERROR_PIN
    asks = getattr(block, "asks", False)
    return BlockSpec(
        id=block.id,
        # A burst can be lost with its workflow task and come out otherwise, so none may ask a person anything.
        lane=Lane.BURST if block.effect == "pure" and not asks else Lane.ACTIVITY,
        inputs=block.Input.model_json_schema(),
        outputs=outputs,
        check=partial(_check_constants, block),
        check_sample=partial(_check_sample, block),
        streams=streams,
        branches=branches,
        templates=marked(block.Input, Mark.TEMPLATE),
        supplies=getattr(block, "supplies", None),
        asks=asks,
        sensitive=block.sensitive,
        takes_credential=block.effect != "pure" or hasattr(block, "parts"),
        parts=getattr(block, "parts", {}),
        internal=hasattr(block, "internal"),
        lists_with=getattr(block, "lists_with", None),
    )


def _check_constants(block: type[Block], constants: dict[str, Json], wired: Set[Path]) -> Iterator[Finding]:
    try:
        block.Input.model_validate_json(to_json(constants), strict=True)
    except ValidationError as error:
        for finding in findings(error.errors(), constants):
            absent = finding.code == "missing-key" and len(finding.path) == 1  # The compiler reports those.
            if not absent and not any(overlap(path, finding.path) for path in wired):  # A wire may mend it.
                yield finding
    values = constants.get("values")
    names = {str(path[1]) for path in wired if path[0] == "values" and len(path) > 1}
    names.update(values if isinstance(values, dict) else ())
    for pin in sorted(spec_of(block).templates):
        if isinstance(source := constants.get(pin), str):
            yield from check_template(pin, source, None if ("values",) in wired else names)


def _check_sample(block: type[Block], sample: dict[str, Json]) -> Iterator[Finding]:
    from perdure.blocks.runner import check_output

    for pin, value in sample.items():
        try:
            for item in value if pin in spec_of(block).streams and isinstance(value, list) else [value]:
                check_output(block, pin, item)
        except BlockError as error:
            yield Finding((pin,), "invalid-value", error.message, "Give outputs that the block could give.")
