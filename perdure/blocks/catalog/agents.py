"""Agents. The block only begins and ends one: its turns and its calls are steps of their own."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Literal

from pydantic import Field

from perdure.blocks import models
from perdure.blocks.block import BlockInput, BlockOutput, Branch, Outputs
from perdure.blocks.catalog._guide import GUIDE
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.waits import Converse
from perdure.graph.durations import PositiveDuration, seconds
from perdure.graph.explain import suggest
from perdure.graph.tools import TURN
from perdure.graph.values import Json, flaw
from perdure.llm.exchange import Message, Request, Tool, ToolCall

MAX_CALLS = 100


class Said(BlockInput):
    role: Literal["user", "assistant"]
    text: str = Field(min_length=1)


class Bounds(BlockInput):
    max_turns: int = Field(default=25, ge=1, le=100_000, description="Most calls of the model.")
    max_repairs: int = Field(
        default=5, ge=0, le=100, description="Most turns in a row that are empty, or make only malformed calls."
    )
    max_result_chars: int = Field(
        default=50_000, ge=200, le=5_000_000, description="The model is shown this much of a tool's result."
    )
    context_tokens: int | None = Field(
        default=None, ge=100, description="Keep each request below this. If unset, below the model's own limit."
    )


class Agent(models.ModelBlock, id="ai.agent", effect="pure"):
    """Let a model call the nodes listed under `tools`, turn after turn, until it answers."""

    parts: ClassVar[dict[str, str]] = {TURN: "ai.turn"}
    guide: ClassVar[str] = ""

    class Input(Bounds, models.PromptInput):
        history: list[Said] = Field(default=[], description="An earlier conversation: `{role, text}` for each message.")
        max_time: PositiveDuration | None = Field(default=None, description="For all of it, waits included.")

    class Output(BlockOutput):
        text: str
        turns: int

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed:
            given = args.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"values", "max_time"})
            system = "\n\n".join(filter(None, (self.guide, args.system)))
            raise Converse(
                {"cache": True} | given | {"system": system}, seconds(args.max_time) if args.max_time else None
            )
        if ctx.memo is None:
            raise BlockError(f"The agent did not answer within its max_time of {args.max_time}.", code="max-time")
        if error := ctx.memo.get("error"):
            raise BlockError(error["message"], code=error["code"])
        yield "text", ctx.memo["text"]
        yield "turns", ctx.memo["turns"]


class Autopilot(Agent, id="ai.autopilot", effect="pure"):
    """An agent whose tools are Perdure itself: it finds and runs blocks, writes and runs graphs, and uses files.

    It acts with the rights of whoever started the run and within its budget, and asks before anything sensitive.
    """

    parts = Agent.parts | {
        **{name: f"platform.{name}" for name in ("find_blocks", "run_block", "read_graphs", "check_graph")},
        **{name: f"platform.{name}" for name in ("save_graph", "run_graph", "read_runs")},
        "list_files": "files.list",
        "read_file": "files.read",
        "write_file": "files.write",
    }
    guide = GUIDE


@dataclass(frozen=True)
class Showing:
    """What one turn puts before the model."""

    system: str
    tools: list[Json]
    messages: Sequence[Message]
    can_shrink: Callable[[], bool]


class Turn(models.ModelBlock, id="ai.turn", effect="repeatable"):
    """One call of an agent's model."""

    internal: ClassVar[bool] = True

    class Input(Bounds, models.ModelInput):
        pass

    class Output(BlockOutput):
        text: Branch[str]
        calls: Branch[list[Any]]
        native: Branch[Any]
        overflow: Branch[bool] = Field(description="The request was too long, and the next turn's will be shorter.")

    _request: Request | None = None

    async def _asking(self, args: Input, ctx: Context) -> Request:
        if self._request is None:
            shown: Showing = ctx._errands
            tools = tuple(Tool(tool["name"], tool["description"], tool["schema"]) for tool in shown.tools)
            self._request = await args.request(ctx, shown.messages, system=shown.system, tools=tools)
        return self._request

    async def most_cost(self, args: Any, ctx: Context) -> Decimal | None:
        return await models.most_cost(await self._asking(args, ctx), ctx)

    async def run(self, args: Input, ctx: Context) -> Outputs:
        shown: Showing = ctx._errands
        try:
            reply = await models.converse(await self._asking(args, ctx), ctx)
        except BlockError as error:
            if error.code != "context-too-long" or not shown.can_shrink():
                raise
            yield "overflow", True
            return
        tools = {tool["name"]: tool for tool in shown.tools}
        calls = []
        for index, call in enumerate(reply.calls):
            problem = f"A turn can make {MAX_CALLS} calls." if index >= MAX_CALLS else await _problem(call, tools, ctx)
            calls.append({"id": call.id, "name": call.name, "arguments": call.arguments, "problem": problem})
        yield "text", reply.text
        yield "calls", calls
        yield "native", reply.native


def arguments_of(text: str) -> Json:
    """Providers send no text at all for a tool without parameters."""
    return json.loads(text) if text.strip() else {}


async def _problem(call: ToolCall, tools: dict[str, Json], ctx: Context) -> str | None:
    if call.name not in tools:
        return f'There is no tool "{call.name[:100]}". {suggest(call.name, tools, "The tools are") if tools else ""}'
    try:
        arguments = arguments_of(call.arguments)
    except (ValueError, RecursionError) as error:
        return f"The arguments are not valid JSON: {str(error)[:200]}."
    if not isinstance(arguments, dict):
        return "The arguments must be a JSON object."
    if reason := flaw([[arguments]]):
        return f"An argument {reason}."
    try:
        reason = await ctx._world.confined.misfit(tools[call.name]["schema"], arguments)
    except BlockError:
        return "The tool's own schema is broken, so it cannot be used."
    return reason and f"The arguments do not fit the tool's parameters. {reason}"
