"""Resolves the wires of one graph against its blocks' pins and types."""

from collections.abc import Mapping
from dataclasses import dataclass

from perdure.graph import model, schemas
from perdure.graph.catalog import BlockSpec, Catalog
from perdure.graph.explain import listed, suggest
from perdure.graph.paths import MAX_TARGET_INDEX, Path, PathError, parse, show
from perdure.graph.plan import ERROR, INPUTS, Source, Wire
from perdure.graph.report import Report
from perdure.graph.values import shown, spoken

_PATH_HINT = 'Write node.pin.key, node.pin[0] or inputs["any text"].'


@dataclass(frozen=True)
class Origin:
    """Where a wire was written, and whether its author chose `static`."""

    path: Path
    static: bool | None


class Wiring:
    def __init__(
        self, body: model.Body, at: Path, catalog: Catalog, report: Report, graphs: Mapping[str, model.Body]
    ) -> None:
        self._graphs = graphs
        self._body, self._at, self._catalog, self._report = body, at, catalog, report
        self.wires: list[Wire] = []
        self.origins: list[Origin] = []

    def into(self, name: str, action: model.Action, at: Path, *, undo: bool = False) -> tuple[list[int], set[Path]]:
        """Adds the wires under `from`. Gives their numbers, and the input paths that they fill."""
        spec = self._catalog.get(action.block)
        numbers: list[int] = []
        targets: set[Path] = set()
        for key, wire in action.from_.items():
            here = (*at, "from", key)
            sources, kinds = self._sources(wire, here, undoing=name if undo else None)
            if not (target := self._target(key, spec, here)):
                continue
            if target in targets:
                hint = "To merge sources, list them in one wire."
                self._report.add(here, "duplicate-key", f"{show(target)} is wired twice.", hint)
            targets.add(target)
            if spec:
                self._compare(wire, kinds, schemas.kinds_at(spec.inputs, target), key, here)
            numbers.append(self._add(wire, sources, here, None if undo else name, target))
        return numbers, targets

    def after(self, name: str, node: model.Node, at: Path) -> list[int]:
        places = [(wire, (*at, "after", index)) for index, wire in enumerate(node.after)]
        return [self._add(wire, self._sources(wire, here, bare=True)[0], here, name, ()) for wire, here in places]

    def output(self, name: str, wire: model.Wire) -> int:
        here = (*self._at, "outputs", name)
        return self._add(wire.model_copy(update={"missing": "skip"}), self._sources(wire, here)[0], here, None, ())

    def _add(self, wire: model.Wire, sources: list[Source], at: Path, node: str | None, target: Path) -> int:
        skip = wire.missing == "skip"
        self.wires.append(Wire(tuple(sources), node, target, False, wire.optional, wire.collect, skip))
        self.origins.append(Origin(at, wire.static))
        return len(self.wires) - 1

    def _parsed(self, text: str, at: Path) -> Path:
        try:
            path = parse(text)
        except PathError as error:
            self._report.add(at, "invalid-path", str(error), _PATH_HINT)
            return ()
        return (str(path[0]), *path[1:])

    def _target(self, key: str, spec: BlockSpec | None, at: Path) -> Path:
        target = self._parsed(key, at)
        if any(isinstance(part, int) and part > MAX_TARGET_INDEX for part in target):
            message = f"{shown(key)} has an index above {MAX_TARGET_INDEX:,}."
            self._report.add(at, "invalid-path", message, 'If the number is a key, quote it: body["2026"].')
        elif not target or spec is None:
            return target
        elif target[0] not in (pins := spec.inputs["properties"]):
            hint = suggest(target[0], pins, "Its inputs are")
            self._report.add(at, "unknown-pin", f"{spec.id} has no input {shown(target[0])}.", hint)
        elif not schemas.kinds_at(spec.inputs, target):
            message = f'The input "{target[0]}" of {spec.id} has no part {show(target[1:])}.'
            self._report.add(at, "type-mismatch", message, f'Wire "{target[0]}" as a whole.')
        else:
            return target
        return ()

    def _sources(
        self, wire: model.Wire, at: Path, *, bare: bool = False, undoing: str | None = None
    ) -> tuple[list[Source], dict[str, frozenset[str]]]:
        """A wire's sources, and the kinds of value that each can give."""
        sources, kinds = [], {}
        for text in dict.fromkeys(wire.source):
            path = () if self._report.full else self._parsed(text, at)
            if path and (found := self._source(path, at, bare, undoing)):
                sources.append(Source(str(path[0]), str(path[1]) if len(path) > 1 else None, path[2:]))
                kinds[text] = found
            else:
                # Standing in as a graph input, a broken source cannot make a cycle look dead as well.
                sources.append(Source(INPUTS))
        return sources, kinds

    def _source(self, path: Path, at: Path, bare: bool, undoing: str | None) -> frozenset[str]:
        name, add = str(path[0]), self._refuse
        if name == INPUTS:
            pins = {key: schemas.of_input(spec.type) for key, spec in self._body.inputs.items()}
            schema, owner, noun = {"type": "object", "properties": pins}, "The graph", "input"
        elif name not in self._body.nodes:
            hint = suggest(name, [INPUTS, *self._body.nodes], "A source starts with one of")
            return add(at, "unknown-node", f"There is no node {shown(name)}.", hint)
        elif undoing not in (None, name):
            hint = f"Use {undoing}.PIN, {undoing}.inputs.NAME (what the step was given) or inputs.NAME."
            return add(at, "invalid-undo", f'The undo of "{undoing}" cannot read from "{name}".', hint)
        elif not (spec := self._catalog.get(self._body.nodes[name].block)):
            return schemas.ANY
        elif undoing and path[1:2] == (INPUTS,):
            pins, path = spec.inputs["properties"], path[1:]
            schema, owner, noun = spec.inputs, f'"{name}" ({spec.id})', "input"
            if len(path) == 1:
                return frozenset(["object"])
        else:
            pins = {pin: kind for pin, kind in spec.outputs["properties"].items() if not (undoing and pin == ERROR)}
            schema, owner, noun = spec.outputs, f'"{name}" ({spec.id})', "output"
            self._check_meaning(spec, path, at, bare)
        if len(path) == 1:
            if bare and name != INPUTS:
                return schemas.ANY
            hint = f"Add one of its {noun}s: {listed((show((name, pin)) for pin in pins), 'or')}."
            return add(at, "unknown-pin", f"{owner} is named without an {noun}.", hint)
        if str(path[1]) not in pins:
            hint = suggest(path[1], pins, f"Its {noun}s are")
            return add(at, "unknown-pin", f"{owner} has no {noun} {shown(str(path[1]))}.", hint)
        if not (kinds := schemas.kinds_at(schema, path[1:])):
            message = (
                f"{show(path[:2])} is {_either(schemas.kinds_at(schema, path[1:2]))} with no part {show(path[2:])}."
            )
            return add(at, "type-mismatch", message, f"Correct the path, or use {show(path[:2])} as a whole.")
        return kinds

    def _check_meaning(self, spec: BlockSpec, path: Path, at: Path, bare: bool) -> None:
        """What a pin's schema cannot show."""
        name = str(path[0])
        if bare and spec.asks and len(path) == 1:
            message = f'"{name}" ends successfully whether it is approved, rejected or expired, and this then runs.'
            self._report.add(
                at, "after-any-decision", message, f"To run only once it is approved, write {name}.approved."
            )
        called = self._body.nodes[name].with_.get("graph") if spec.supplies is not None else None
        if isinstance(called, str) and (callee := self._graphs.get(called)):
            for output in {"outputs": path[2:3], "results": path[3:4]}.get(str(path[1:2] and path[1]), ()):
                if str(output) not in callee.outputs:
                    message = f'The sub-graph "{called}" has no output {shown(output)}.'
                    self._report.add(at, "unknown-pin", message, suggest(output, callee.outputs, "Its outputs are"))

    def _refuse(self, at: Path, code: str, message: str, hint: str) -> frozenset[str]:
        self._report.add(at, code, message, hint)
        return frozenset()

    def _compare(
        self, wire: model.Wire, given: dict[str, frozenset[str]], wanted: frozenset[str], key: str, at: Path
    ) -> None:
        for text, kinds in ({"A collect wire": frozenset(["list"])} if wire.collect else given).items():
            if kinds & wanted - {"null"} or kinds == {"null"}:
                continue
            hint = f"Wire {_either(wanted)} here."
            if wanted - {"null"} == {"list"}:
                hint = "Add collect: true to gather the values into a list."
            elif wanted - {"null"} == {"string"}:
                hint = "Turn it into text with text.template."
            message = f'{text} gives {_either(kinds)}, but "{key}" takes {_either(wanted)}.'
            self._report.add(at, "type-mismatch", message, hint)


def _either(kinds: frozenset[str]) -> str:
    return listed((spoken(kind) for kind in sorted(kinds - {"null"} or kinds)), "or")
