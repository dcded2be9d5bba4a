"""One turn of an agent. It reads its calls' results from their steps' rows, so no transcript passes through Temporal.

What the model is to be given is appended to the transcript with the attempt's claim, and its reply with its result.
"""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic_core import to_json

from perdure.activities.frame import Frame, Pins, RunView, list_step, turn_step
from perdure.blocks import models
from perdure.blocks.block import NOT_FOR_MODELS
from perdure.blocks.catalog.agents import Bounds, Showing, arguments_of
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.runner import Attempt, Yields
from perdure.engine import jobs
from perdure.engine.parcels import Parcel
from perdure.engine.state import Call
from perdure.graph.explain import listed
from perdure.graph.tools import LIST, TURN
from perdure.graph.values import Json, digest
from perdure.services.agents import conversations, precedent, toolbox, transcript
from perdure.services.agents.precedent import Precedent
from perdure.services.agents.transcript import Entry, Kind
from perdure.services.agents.window import Window, fitted
from perdure.services.platform import Platform
from perdure.services.records import GATE
from perdure.store.database import Driver, driver_of
from perdure.store.journal import Journal
from perdure.store.tables import Step
from perdure.store.values import Values, decode
from perdure.workflows.payloads import adapter

_OPENING = ("prompt", "system", "images", "history")
_EMPTY = "Your reply was empty. Call a tool, or give your answer."


@dataclass(frozen=True)
class _Cursor:
    """What one turn hands to the next."""

    turn: int = 1
    length: int = 0
    """Of the transcript, when the last turn ended."""
    calls: int = 0
    repairs: int = 0
    heard: int = 0
    """The run's event up to which no message for the agent is left."""
    window: Window = field(default_factory=Window)
    density: float = 3
    """Bytes for each token, as the provider last counted them."""
    room: int | None = None
    """The bytes to stay below, once the provider has refused a request as too long."""


class _Row(NamedTuple):
    id: str
    block: str
    status: str
    maybe_done: bool
    error: Json
    outputs: Json
    inputs: Json


_ROWS = f"SELECT {', '.join(_Row._fields)} FROM steps WHERE run_id = $1 AND id = ANY($2)"


class TurnFrame(Frame):
    def __init__(self, platform: Platform, run: RunView, job: jobs.RunStep, values: Values) -> None:
        super().__init__(run, job, values)
        self._platform, self._agent = platform, str(job.caller)
        self._entries: list[Entry] = []
        self._unwritten: list[Entry] = []
        self._shown: dict[str, Json] = {}

    async def _inputs(self) -> dict[str, Json]:
        given = dict(await self.values.value(self.job.given[0]))
        self._cursor = adapter(_Cursor).validate_python(given.pop("cursor", {}))
        self._opening = {pin: given.pop(pin) for pin in _OPENING if pin in given}
        self._bounds = Bounds.model_validate({pin: given[pin] for pin in Bounds.model_fields if pin in given})
        self._settings = given
        return {**given, **self.redo.get("with", {})}

    async def attempt(self, changes: dict[str, Json]) -> Attempt:
        attempt = await super().attempt(changes)
        if not self._entries:
            await self._load()
        await self._show(attempt.args, attempt.ctx)
        return attempt

    def fingerprint(self) -> str:
        asked = {pin: value for pin, value in (self.inputs or {}).items() if pin not in Bounds.model_fields}
        return digest([self.job.place, self.job.node, asked, self._entries[-1].chain])[:32]

    def recorded_inputs(self) -> Pins | None:
        return self.inputs and self.pins(self.inputs | self.changes | self._shown)

    async def claim(self, journal: Journal, row: Step) -> bool:
        row.inputs = self.recorded_inputs()
        return await transcript.append(journal, self._agent, self._unwritten)

    # Before the model is asked

    async def _load(self) -> None:
        cursor, run, recent = self._cursor, self.run.id, self._platform.transcripts
        known, window = recent.get(run, self._agent), cursor.window
        known = known[: bisect_left(known, cursor.length, key=lambda entry: entry.position)]
        async with self._platform.database.reading() as driver:
            new = await transcript.read(
                driver, run, self._agent, known[-1].position + 1 if known else 0, window.dropped
            )
        # An attempt that runs again after its turn has ended finds more than it was given.
        known += takewhile(
            lambda e: e.turn < cursor.turn or (e.turn == cursor.turn and e.kind not in ("reply", "end")), new
        )
        old = bisect_left(known, window.dropped, key=lambda entry: entry.position)
        known[:old] = filter(window.shows, known[:old])
        recent.put(run, self._agent, known)
        self._entries = list(known)
        if not (known and known[-1].position >= cursor.length):  # Or an earlier attempt has done this.
            await self._continue()

    def _add(self, kind: Kind, **content: Json) -> None:
        entry = transcript.following(self._entries[-1] if self._entries else None, self._cursor.turn, kind, content)
        self._entries.append(entry)
        self._unwritten.append(entry)

    async def _continue(self) -> None:
        if opening := not self._entries:
            self._add("setup", system=self._opening["system"], tools=await self._tools())
            for said in self._opening.get("history", ()):
                self._add("history", **said)
            self._add("objective", text=self._opening["prompt"], images=self._opening.get("images", []))
        last = self._entries[-1]
        calls = last.content.get("calls", ())
        async with self._platform.database.reading() as driver:
            before = await self._precedent(driver, last) if opening or last.kind == "reply" else Precedent()
            messages = await conversations.unheard(driver, self.run.id, self._agent, self._cursor.heard)
        if last.kind == "reply" and last.message is None:
            self._add("note", text=_EMPTY)
        steps = [self._step_of(call) for call in calls if not call["problem"]]
        rows = await self._rows([*steps, *(step + GATE for step in steps)])
        for call in calls:
            if (text := before.failures.get(call["id"])) is not None:
                self._add("result", call=call["id"], text=text, failed=True)
            else:
                text, failed = await self._result(call, rows)
                self._add(
                    "result", call=call["id"], text=transcript.cut(text, self._bounds.max_result_chars), failed=failed
                )
        for said in (*before.messages, *messages):
            self._add("person", **said)

    async def _rows(self, ids: list[str]) -> dict[str, _Row]:
        async with self._platform.database.reading() as driver:
            return {row["id"]: _Row(*row) for row in await driver.fetch(_ROWS, self.run.id, ids)}

    async def _tools(self) -> list[Json]:
        nodes, agent = self.graph.nodes, self.job.node
        steps = {name: list_step(self._agent, name) for name in nodes[agent].tools if LIST in nodes[name].parts}
        rows = await self._rows(list(steps.values()))
        offered = {name: await self.values.value(decode(rows[step].outputs["tools"])) for name, step in steps.items()}
        for name, tools in offered.items():
            names = [tool["name"] for tool in tools]
            if nodes[name].constants.get("tool") not in (None, *names) and not self.run.dry:
                message = (
                    f'The server of "{name}" has no tool "{nodes[name].constants["tool"]}". It has {listed(names)}.'
                )
                raise BlockError(message, code="unknown-tool")
        try:
            return toolbox.describe(self.run.program.plan, self.graph, agent, self.run.registry, offered)
        except KeyError as error:
            raise BlockError(
                f"The block {error.args[0]} is not installed on this worker.", code="unknown-block"
            ) from None

    def _step_of(self, call: Json) -> str:
        return f"{self._agent}.{call['name']}:{call['number']}"

    async def _result(self, call: Json, rows: dict[str, _Row]) -> tuple[str, bool]:
        if call["problem"]:
            return f"This call was not run. {call['problem']}", True
        gate = rows.get(self._step_of(call) + GATE)
        row = rows.get(self._step_of(call)) or gate
        if row is None or row.status != "completed":
            error = (row and row.error) or {"code": "stopped", "message": "The call was stopped."}
            doubt = " It may have had its effect all the same." if row and row.maybe_done else ""
            return f"{error['message']}{doubt} [{error['code']}]", True
        hidden = self.run.registry[row.block].outputs["properties"] if row.block in self.run.registry else {}
        pins = [pin for pin in row.outputs if not hidden.get(pin, {}).get(NOT_FOR_MODELS)]
        outputs = {pin: await self.values.value(decode(row.outputs[pin])) for pin in pins}
        text = outputs["text"] if pins == ["text"] and isinstance(outputs["text"], str) else to_json(outputs).decode()
        if gate and (edits := await _edits(gate, self.values)):
            text = f"A person changed these inputs before approving the call: {edits}\n{text}"
        return text, False

    async def _precedent(self, driver: Driver, anchor: Entry) -> Precedent:
        if not self.run.lineage:
            return Precedent()
        found = await precedent.after(driver, self.run.lineage, self.job.place, self.job.node, self._agent, anchor)
        afresh = {
            call["id"] for call in anchor.content.get("calls", ()) if self.redo or self._chosen(self._step_of(call))
        }
        return replace(found, failures={call: text for call, text in found.failures.items() if call not in afresh})

    async def _show(self, args: Any, ctx: Context) -> None:
        cursor, entries, setup = self._cursor, self._entries, self._entries[0].content
        limit = (await models.limits(args.model, ctx)).context_window
        tokens = min(filter(None, (args.context_tokens, limit and max(limit - args.max_tokens, limit // 2))), default=0)
        fixed = len(to_json(setup))
        room = min(0.9 * tokens * cursor.density or float("inf"), cursor.room or float("inf")) - fixed
        self._window = window = fitted(entries, cursor.window, room)
        messages = window.messages(entries)
        self._bytes = fixed + (size := sum(message.size for message in messages))
        objective = next(entry for entry in entries if entry.kind == "objective")
        if (images := objective.content["images"]) and not self.run.dry:  # Its files may be made up.
            prompt = {"model": args.model, "prompt": objective.content["text"], "images": images}
            with_images = await models.PromptInput.model_validate(prompt).opening(ctx)
            messages = [with_images if message is objective.message else message for message in messages]

        def can_shrink() -> bool:
            return fitted(entries, window, 0).size(entries) < size

        ctx._errands, self._meter = Showing(setup["system"], setup["tools"], messages, can_shrink), ctx._meter
        self._shown = {"shown": {"entries": entries[-1].position + 1, "window": asdict(window)}}

    # After it has answered

    async def finish(self, journal: Journal, row: Step, yields: Yields) -> tuple[jobs.Done, Pins]:
        if not row.attempts and not await self.claim(journal, row):  # A result that is reused, or a sample.
            raise BlockError("Another attempt has changed the transcript.", code="superseded")
        outputs, cursor, last = dict(yields), self._cursor, self._entries[-1]
        said = takewhile(lambda entry: entry.kind == "person", reversed(self._entries))
        heard = max([cursor.heard, *(entry.content["event"] for entry in said)])
        driver = await driver_of(journal.session)
        unheard = await conversations.unheard(driver, self.run.id, self._agent, heard)
        cursor = replace(cursor, heard=heard if unheard else journal.run.events, window=self._window)
        if counted := self._meter.tokens["input_tokens"]:
            cursor = replace(cursor, density=round(min(max(self._bytes / counted, 1), 5), 2))
        added, calls, answer = [], [], None
        if outputs.get("overflow"):
            cursor = replace(cursor, room=int(self._bytes * 0.7))
        else:
            calls = [call | {"number": cursor.calls + n} for n, call in enumerate(outputs["calls"], 1)]
            content = {"text": outputs["text"], "calls": calls, "native": outputs.get("native")}
            added.append(last := transcript.following(last, cursor.turn, "reply", content))
            useful = any(not call["problem"] for call in calls) if calls else last.message is not None
            cursor = replace(cursor, calls=cursor.calls + len(calls), repairs=0 if useful else cursor.repairs + 1)
            before = await self._precedent(driver, last)
            if useful and not (calls or unheard or before.messages):
                answer = {"text": outputs["text"], "turns": cursor.turn}
            calls = [call for call in calls if call["problem"] or call["id"] not in before.failures]
        if answer := answer or self._exhausted(cursor, calls):
            added.append(transcript.following(last, cursor.turn, "end", {}))
        await transcript.append(journal, self._agent, added)
        with self.sized():
            if answer:
                return jobs.Done({}, answer=[self.values.parcel(answer)]), self.pins(outputs)
            cursor = replace(cursor, turn=cursor.turn + 1, length=last.position + 1)
            return jobs.Done({}, then=self._rounds(calls, cursor)), self.pins(outputs)

    def _exhausted(self, cursor: _Cursor, calls: list[Json]) -> Json:
        if cursor.repairs > self._bounds.max_repairs:
            code, fault = ("bad-tool-call", calls[0]["problem"]) if calls else ("empty-reply", "The reply was empty.")
            message = f"The model gave nothing usable in {cursor.repairs} turns in a row. The last time: {fault}"
        elif cursor.turn >= self._bounds.max_turns:
            code, message = "max-turns", f"The agent did not answer within its max_turns of {cursor.turn:,}."
        else:
            return None
        return {"error": {"code": code, "message": message}}

    def _rounds(self, calls: list[Json], cursor: _Cursor) -> list[list[Call]]:
        tools = {tool["name"]: tool for tool in self._entries[0].content["tools"]}
        steps, given = [], {}
        for call in calls:
            if not call["problem"]:
                tool, arguments = tools[call["name"]], arguments_of(call["arguments"])
                steps.append(Call(self._step_of(call), tool["node"], part=tool.get("part", "")))
                given[steps[-1].step] = (
                    {"tool": tool["remote"], "arguments": arguments} if "remote" in tool else arguments
                )
        turn = Call(turn_step(self._agent, cursor.turn), self.job.node, part=TURN, vital=True)
        given[turn.step] = self._settings | {"cursor": adapter(_Cursor).dump_python(cursor, exclude_defaults=True)}
        parcels = self.values.light({step: [Parcel(value)] for step, value in given.items()})
        return [[replace(call, given=parcels[call.step]) for call in each] for each in (steps, [turn]) if each]


async def _edits(gate: _Row, values: Values) -> str:
    approved = await values.value(decode(gate.outputs["approved"]))
    asked = {pin: await values.value(decode(entry)) for pin, entry in (gate.inputs or {}).items()}
    changed = {pin: value for pin, value in approved.items() if digest(value) != digest(asked.get(pin))}
    return json.dumps(changed, ensure_ascii=False) if changed else ""
