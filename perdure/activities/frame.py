"""One call of one step, as far as it is the same in a burst and in an activity of its own."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias, TypeVar
from uuid import UUID, uuid5

from perdure.activities.wiring import gather, scatter
from perdure.blocks.block import Block
from perdure.blocks.context import Context, World
from perdure.blocks.failures import BlockError
from perdure.blocks.registry import Registry
from perdure.blocks.runner import Attempt, Yields, fill_templates
from perdure.blocks.waits import AwaitRun, AwaitSignal, CallAgain, Converse, RunGraph, Suspension
from perdure.engine import jobs
from perdure.engine.parcels import ByWire, Parcel
from perdure.engine.state import Call, Fan, Note, Reason
from perdure.graph.paths import overlay, parse, underlay
from perdure.graph.plan import ERROR, INPUTS
from perdure.graph.tools import LIST, TURN
from perdure.graph.values import Json, digest, flaw
from perdure.services.plans import Program
from perdure.services.records import redo_key
from perdure.store.journal import Journal
from perdure.store.tables import Step
from perdure.store.values import TooLarge, Values, decode, encode
from perdure.workflows.payloads import adapter

_T = TypeVar("_T")

MAX_DEPTH = 16
RUN_RECHECK = 600
_FROM_SAMPLES = ("missing-value", "missing-file", "invalid-input", "template-error")
_PIN = "If a made-up value is the cause, give the node that it came from a `sample`."

Pending: TypeAlias = jobs.Waiting | jobs.Spawned | jobs.Calling
Pins: TypeAlias = dict[str, Json]
"""A step's inputs or outputs as its row holds them: an encoded parcel for each pin."""


@dataclass(frozen=True)
class RunView:
    """What a step needs to know of its run."""

    id: UUID
    workspace: UUID
    program: Program
    registry: Registry
    world: World
    lineage: list[UUID]
    redo: dict[str, Json]
    dry: dict[str, Json] | None = None
    errands: Callable[[jobs.RunStep], object] | None = None
    """For a step, what the `platform.*` blocks use."""


def turn_step(agent: str, turn: int) -> str:
    return f"{agent}.turn-{turn}"


def list_step(agent: str, tool: str) -> str:
    return f"{agent}.tools-{tool}"


class Frame:
    def __init__(self, run: RunView, job: jobs.RunStep, values: Values) -> None:
        self.run, self.job, self.values = run, job, values
        self.topology = run.program.graphs[job.graph]
        self.graph = self.topology.graph
        self.node = self.graph.nodes[job.node].action(job.undo, job.part)
        self.inputs: dict[str, Json] | None = None
        self.changes: dict[str, Json] = {}
        """What the attempt in hand lays over the inputs, such as a fallback's model."""
        self.gathers_a_merge = not self.topology.merged.isdisjoint(self.node.wires)
        """Whether the order of its inputs depends on timing, and so may be another in a retry."""
        self._likeness: Json = None
        self.redo = self._chosen(job.step)
        if job.part == TURN and not self.redo and (agent := self._chosen(str(job.caller))):
            self.redo = {"since": agent["since"]}
        self.key = str(uuid5(run.id, job.step))

    def _chosen(self, step: str) -> dict[str, Json]:
        chosen: dict[str, Json] = self.run.redo.get(redo_key(self.job.place, step), {}) if self.run.redo else {}
        return chosen if chosen.get("step") in (None, step) else {}

    @property
    def block(self) -> type[Block]:
        if (block := self.run.registry.blocks.get(self.node.block)) is None:
            raise BlockError(f"The block {self.node.block} is not installed on this worker.", code="unknown-block")
        return block

    @contextmanager
    def sized(self) -> Iterator[None]:
        """A value past the limit fails the step, once."""
        try:
            yield
        except TooLarge as error:
            raise BlockError(f'"{self.job.node}" cannot go on. {error.message}', code=error.code) from None

    async def prepare(self) -> Attempt:
        """Raises a BlockError if the step cannot run with what it was given."""
        with self.sized():
            inputs = await self._inputs()
            if reason := await self.aside(flaw, inputs):
                raise BlockError(f"An input {reason}.", code="invalid-input")
            self.inputs = inputs
        return await self.attempt({})

    async def attempt(self, changes: dict[str, Json]) -> Attempt:
        ctx, self.changes = Context(self.run.world, self.key), changes
        ctx._errands = self.run.errands and self.run.errands(self.job)
        with self.sized():
            if fan := self.job.fan:
                ctx.memo = sorted((p.value for p in await self.values.open(fan.results)), key=lambda r: r["index"])
            elif self.job.memo:
                ctx.memo = await self.values.value(self.job.memo[0])
        ctx.resumed, ctx.timed_out = bool(self.job.fan or self.job.memo or self.job.timed_out), self.job.timed_out
        return await self.aside(Attempt, self.block, (self.inputs or {}) | changes, ctx)

    async def aside(self, work: Callable[..., _T], *args: Any) -> _T:
        """Work on a large value goes to a thread, so that other runs keep their heartbeats."""
        return await asyncio.to_thread(work, *args) if self.values.bulky else work(*args)

    async def _inputs(self) -> dict[str, Json]:
        if self.job.approved:
            return dict(await self.values.value(self.job.approved[0]))
        inputs, wired = await gather(self.graph, self.node, self.job.args, self.values)
        changed = self.redo.get("with", {})
        if self.job.part == LIST:
            return {pin: inputs[pin] for pin in inputs if pin in self.run.registry[self.block.id].inputs["properties"]}
        if self.job.given:
            given = await self.values.value(self.job.given[0])
            wired |= given.keys() - inputs.keys()  # What a model wrote is data, and never a template.
            inputs = underlay(inputs, given)
            for text, parameter in (self.node.parameters or {}).items():
                if not parameter.required:
                    inputs = underlay(inputs, overlay({}, parse(text), parameter.default))
        elif self.gathers_a_merge:
            unordered, _ = await gather(self.graph, self.node, self.job.args, self.values, self.topology.merged)
            self._likeness = unordered | changed
        return await fill_templates(self.block, inputs | changed, wired | changed.keys(), self.run.world)

    def fingerprint(self) -> str:
        """What a retry finds the step by. The terms of an approval are part of what was approved."""
        job, asks = self.job, self.run.registry[self.node.block].asks
        terms = self.node.approval if job.gate else self.graph.wait_for_review if asks else None
        return digest([job.place, job.node, self.node.block, terms, job.undo, self._likeness or self.inputs])[:32]

    async def identity(self) -> str:
        """What tells this step from its node's others: the values that were streamed to it."""
        job = self.job
        streamed = {index: parcels for index, parcels in job.args.items() if not self.graph.wires[index].static}
        inputs, _ = await gather(self.graph, replace(self.node, constants={}), streamed, self.values)
        given = [await self.values.value(parcel) for parcel in job.given]
        return digest([job.place, job.node, job.undo, inputs, *given])[:32]

    def is_wired(self, pin: str) -> bool:
        wires = (self.graph.wires[index] for index in self.topology.outgoing[self.job.node])
        return any((source.node, source.pin) == (self.job.node, pin) for wire in wires for source in wire.sources)

    def pins(self, values: dict[str, Json]) -> Pins:
        stored = self.values.light({pin: [Parcel(value)] for pin, value in values.items()})
        return {pin: encode(parcels[0]) for pin, parcels in stored.items()}

    def recorded_inputs(self) -> Pins | None:
        try:
            return None if self.inputs is None else self.pins(self.inputs)
        except TooLarge:  # Each wire is within the limit, but what they add up to need not be.
            return None

    async def claim(self, journal: Journal, row: Step) -> bool:
        """Writes whatever goes with an attempt's claim. False if the attempt has to be prepared again."""
        return True

    async def finish(self, journal: Journal, row: Step, yields: Yields) -> tuple[jobs.Done, Pins]:
        return self.done(yields)

    def done(self, yields: Yields) -> tuple[jobs.Done, Pins]:
        """The outcome of a step that has succeeded, and its outputs for the record."""
        streams = self.run.registry[self.node.block].streams if self.node.block in self.run.registry else ()
        outputs: dict[str, Json] = {}
        for pin, value in yields:
            if pin in streams:
                outputs.setdefault(pin, []).append(value)
            else:
                outputs[pin] = value
        with self.sized():
            return jobs.Done(self._send([*yields, (None, None)]), self._undo_entry(yields)), self.pins(outputs)

    async def yields_of(self, outputs: Pins, values: Values) -> Yields:
        """The reverse of `done`, for a step whose result is reused."""
        return self.as_yields({pin: await values.value(decode(entry)) for pin, entry in outputs.items()})

    def as_yields(self, outputs: dict[str, Json]) -> Yields:
        streams = self.run.registry[self.node.block].streams if not self.job.gate else ()
        many = {pin for pin in streams if isinstance(outputs.get(pin), list)}
        return [(pin, item) for pin, value in outputs.items() for item in (value if pin in many else [value])]

    def failed(self, error: BlockError) -> jobs.Failed:
        made_up = self.run.dry and error.code in _FROM_SAMPLES and _PIN not in error.message
        note = Note(error.code, f"{error.message} {_PIN}" if made_up else error.message, self.job.node)
        return jobs.Failed(note, self._send([(ERROR, asdict(note))]))

    def suspended(self, suspension: Suspension) -> Pending:
        with self.sized():
            return self._suspended(suspension)

    def _suspended(self, suspension: Suspension) -> Pending:
        match suspension:
            case CallAgain():
                until = time.time() + (0 if self.run.dry else suspension.seconds)
                return jobs.Waiting(Reason.TIMER, until, memo=[self.values.parcel(suspension.memo)])
            case AwaitRun(run):
                return jobs.Waiting(Reason.RUN, time.time() + RUN_RECHECK, memo=[Parcel(run)])
            case Converse(inputs, seconds) if TURN in self.node.parts:
                agent, nodes = self.job.step, self.graph.nodes
                lists = [
                    Call(list_step(agent, t), t, [], LIST, True) for t in self.node.tools if LIST in nodes[t].parts
                ]
                first = Call(turn_step(agent, 1), self.job.node, [self.values.parcel(inputs)], TURN, True)
                return jobs.Calling([calls for calls in (lists, [first]) if calls], seconds and time.time() + seconds)
            case AwaitSignal(name, seconds):
                return jobs.Waiting(Reason.SIGNAL, None if seconds is None else time.time() + seconds, name)
            case RunGraph(inputs, items, concurrency, skip_failures) if self.node.calls is not None:
                if self.job.depth >= MAX_DEPTH:
                    raise BlockError(f"Sub-graphs are nested more than {MAX_DEPTH} deep.", code="depth-limit")
                parts = self.values.light({"inputs": [Parcel(inputs)], "items": [Parcel(item) for item in items or ()]})
                each = None if items is None else parts["items"]
                total = 1 if items is None else len(items)
                return jobs.Spawned(Fan(self.node.calls, parts["inputs"], each, total, concurrency, skip_failures))
        raise BlockError(f"{self.node.block} cannot wait in this way.", code="block-error")

    def _send(self, yields: list[tuple[str | None, Json]]) -> ByWire:
        if self.job.undo or self.job.part:
            return {}
        undo = self.node.undo.wires if self.node.undo else ()
        wires = (index for index in self.topology.outgoing[self.job.node] if index not in undo)
        return self.values.light(scatter(self.graph, wires, self.job.node, yields))

    def _undo_entry(self, yields: Yields) -> Json:
        """All that undoing this step will need, worked out now while its values are at hand."""
        if self.job.undo or (undo := self.node.undo) is None:
            return None
        own = scatter(self.graph, undo.wires, self.job.node, [*yields, (INPUTS, self.inputs)])
        args: ByWire = {}
        for index in undo.wires:
            wire, parcels = self.graph.wires[index], self.job.args.get(index, []) + own.get(index, [])
            if not parcels and not wire.collect:
                if wire.skip:
                    return None
                parcels = [Parcel(missing=f"{wire.sources[0].node}.{wire.sources[0].pin}, which the step did not give")]
            args[index] = parcels
        args_json = adapter(ByWire).dump_python(self.values.light(args, 2000), mode="json", exclude_defaults=True)
        return {"step": self.job.step, "graph": self.job.graph, "node": self.job.node, "args": args_json}
