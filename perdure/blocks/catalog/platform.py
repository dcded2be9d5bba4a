"""Blocks that use Perdure itself, with the rights of whoever started the run. They are the autopilot's tools."""

from collections.abc import Awaitable, Callable
from typing import Any, Self
from uuid import UUID

from pydantic import Field, model_validator

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs
from perdure.blocks.context import Context
from perdure.blocks.waits import AwaitRun, CallAgain
from perdure.graph.explain import mistake
from perdure.graph.model import Name

_DOCUMENT = "A graph, as YAML text or as an object."


class FindBlocks(Block, id="platform.find_blocks", effect="repeatable"):
    """Search the installed blocks, and give their pins. With no query, name them all."""

    class Input(BlockInput):
        query: str = Field(default="", description="A few words, or a block's id.")

    class Output(BlockOutput):
        blocks: list[dict[str, Any]]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "blocks", await ctx._errands.find_blocks(args.query)


class ReadGraphs(Block, id="platform.read_graphs", effect="repeatable"):
    """Name the stored graphs, or give one's document."""

    class Input(BlockInput):
        name: Name | None = None

    class Output(BlockOutput):
        graphs: list[dict[str, Any]]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "graphs", await ctx._errands.read_graphs(args.name)


class _Document(BlockInput):
    document: str | dict[str, Any] = Field(description=_DOCUMENT)


class CheckGraph(Block, id="platform.check_graph", effect="repeatable"):
    """List a graph's problems, each with a hint. Nothing is stored or run."""

    Input = _Document

    class Output(BlockOutput):
        valid: bool
        problems: list[dict[str, Any]]

    async def run(self, args: _Document, ctx: Context) -> Outputs:
        problems = await ctx._errands.check_graph(args.document)
        yield "valid", all(problem["severity"] != "error" for problem in problems)
        yield "problems", problems


class SaveGraph(Block, id="platform.save_graph", effect="repeatable", sensitive=True):
    """Store a graph. It becomes the version that runs under its name."""

    Input = _Document

    class Output(BlockOutput):
        name: str
        version: int

    async def run(self, args: _Document, ctx: Context) -> Outputs:
        name, version = await ctx._errands.save_graph(args.document)
        yield "name", name
        yield "version", version


class _Ran(BlockOutput):
    run: dict[str, Any] = Field(description="Its `id`, `status`, `outputs`, `errors` and `cost`, however it ended.")


async def _ran(start: Callable[[], Awaitable[str | None]], ctx: Context) -> dict[str, Any]:
    if (started := ctx.memo or await start()) is None:
        raise CallAgain(2)
    run: dict[str, Any] = await ctx._errands.outcome(started)
    if not run.pop("ended"):
        raise AwaitRun(run["id"])
    return run


class RunGraph(Block, id="platform.run_graph", effect="repeatable"):
    """Run a stored graph or a document, and wait for its end. Its sensitive steps wait for approval."""

    class Input(BlockInput):
        name: Name | None = Field(default=None, description="A stored graph.")
        document: str | dict[str, Any] | None = Field(default=None, description=f"{_DOCUMENT} It is not stored.")
        inputs: dict[str, Any] = {}

        @model_validator(mode="after")
        def _one_graph(self) -> Self:
            if (self.name is None) == (self.document is None):
                raise mistake('Exactly one of "name" and "document" is needed.', "Give one.")
            return self

    Output = _Ran

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield (
            "run",
            await _ran(lambda: ctx._errands.start(args.name, args.document, args.inputs, ctx.idempotency_key), ctx),
        )


class RunBlock(Block, id="platform.run_block", effect="repeatable"):
    """Run one block, and wait for its end. A sensitive one waits for approval."""

    class Input(BlockInput):
        block: str
        inputs: dict[str, Any] = {}
        credential: Name | None = Field(default=None, description="A stored credential's name.")

    Output = _Ran

    async def run(self, args: Input, ctx: Context) -> Outputs:
        errands = ctx._errands
        yield (
            "run",
            await _ran(lambda: errands.start_block(args.block, args.inputs, args.credential, ctx.idempotency_key), ctx),
        )


class ReadRuns(Block, id="platform.read_runs", effect="repeatable"):
    """Name the latest runs, or give one's outputs, errors and first steps."""

    class Input(BlockInput):
        id: UUID | None = None

    class Output(BlockOutput):
        runs: list[dict[str, Any]]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield (
            "runs",
            [await ctx._errands.outcome(str(args.id), steps=True)] if args.id else await ctx._errands.recent_runs(),
        )
