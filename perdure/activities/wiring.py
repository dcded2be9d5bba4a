"""Between wires and a block: lays a step's arguments over its constants, and selects what each wire gets back."""

from collections.abc import Container, Iterable

from perdure.blocks.failures import BlockError
from perdure.engine.parcels import ByWire, Parcel, Parcels
from perdure.graph.paths import PathError, overlay, select, show
from perdure.graph.plan import Graph, Node, Source, Wire
from perdure.graph.values import Json, digest
from perdure.store.values import Values


async def gather(
    graph: Graph, node: Node, args: ByWire, values: Values, unordered: Container[int] = ()
) -> tuple[dict[str, Json], set[str]]:
    """A step's inputs, and the names of those that a wire has filled. `unordered` wires are for comparing."""
    inputs, wired = node.constants, set()
    own = (index for index in node.wires if index in args and graph.wires[index].lends is None)
    for index in sorted(own, key=lambda i: len(graph.wires[i].target)):
        wire, parcels = graph.wires[index], await values.open(args[index])
        if missing := next((parcel.missing for parcel in parcels if parcel.missing), None):
            if not wire.optional:
                needer = f'"{show(wire.target)}" needs' if wire.target else "The step waits for"
                raise BlockError(f"{needer} {missing}.", code="missing-value")
            if not wire.collect:
                continue
        if wire.target:
            value = [parcel.value for parcel in parcels if not parcel.missing] if wire.collect else parcels[-1].value
            value = sorted(map(digest, value)) if index in unordered else value
            try:
                inputs = overlay(inputs, wire.target, value)
            except PathError as error:
                raise BlockError(f'"{show(wire.target)}" cannot be set: {error}.', code="invalid-input") from None
            wired.add(str(wire.target[0]))
    return inputs, wired


def scatter(graph: Graph, wires: Iterable[int], node: str, yields: list[tuple[str | None, Json]]) -> ByWire:
    """What these wires get from a node's yields. The pin None is the step's successful end."""
    sent: ByWire = {}
    for index in wires:
        wire = graph.wires[index]
        taps: dict[str | None, list[Source]] = {}
        for source in wire.sources:
            if source.node == node:
                taps.setdefault(source.pin, []).append(source)
        parcels: Parcels = []
        for pin, value in yields:
            for source in taps.get(pin, ()):
                if (parcel := _selected(wire, source, value)).missing is None or not wire.skip:
                    parcels.append(parcel)
        if parcels:
            sent[index] = parcels
    return sent


def _selected(wire: Wire, source: Source, value: Json) -> Parcel:
    try:
        part = select(value, source.path)
    except PathError as error:
        return Parcel(missing=f"{show((source.node, str(source.pin), *source.path))}, but {error}")
    return Parcel() if wire.node and not wire.target else Parcel(part)
