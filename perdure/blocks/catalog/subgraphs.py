"""Blocks that run another graph, in a scope of its own inside the same run."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.waits import RunGraph
from perdure.graph.model import MAX_CONCURRENCY
from perdure.graph.values import Json

_GRAPH = "A name under `graphs`, or a stored graph as `name@version`. It cannot be wired."


class Call(Block, id="flow.call", effect="pure"):
    """Run a sub-graph once. If it fails, so does this step, with the same code."""

    supplies: ClassVar[frozenset[str]] = frozenset()

    class Input(BlockInput):
        graph: str = Field(description=_GRAPH)
        inputs: dict[str, Any] = {}

    class Output(BlockOutput):
        outputs: dict[str, Any]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed:
            raise RunGraph(args.inputs)
        if error := ctx.memo[0].get("error"):
            raise _passed_on(args.graph, error)
        yield "outputs", ctx.memo[0]["outputs"]


class ItemFailure(BaseModel):
    index: int
    error: dict[str, str | None]


class Each(Block, id="flow.each", effect="pure"):
    """Run a sub-graph for each item of a list. It gets `item` and `index` if it declares them."""

    supplies: ClassVar[frozenset[str]] = frozenset(["item", "index"])

    class Input(BlockInput):
        items: list[Any]
        graph: str = Field(description=_GRAPH)
        inputs: dict[str, Any] = Field(default={}, description="Further inputs, the same for every item.")
        concurrency: int = Field(default=10, ge=1, le=MAX_CONCURRENCY, description="Most items in progress at once.")
        on_item_error: Literal["fail", "skip"] = Field(
            default="fail", description="`fail` stops the other items; `skip` lists the item under `failures`."
        )

    class Output(BlockOutput):
        results: list[dict[str, Any]] = Field(description="Each item's outputs, in input order, failed ones left out.")
        failures: list[ItemFailure] = Field(description="`{index, error}` for each item that failed.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed:
            raise RunGraph(args.inputs, args.items, args.concurrency, args.on_item_error == "skip")
        failures = [result for result in ctx.memo if "error" in result]
        if failures and args.on_item_error == "fail":
            raise _passed_on(f"{args.graph}, item {failures[0]['index']}", failures[0]["error"])
        yield "results", [result["outputs"] for result in ctx.memo if "outputs" in result]
        yield "failures", failures


def _passed_on(place: str, error: dict[str, Json]) -> BlockError:
    if error["code"] == "depth-limit":  # Or it would name each of the levels.
        return BlockError(error["message"], code=error["code"])
    where = f"{place}, node {error['node']}" if error["node"] else place
    return BlockError(f"{error['message']} (in {where})", code=error["code"])
