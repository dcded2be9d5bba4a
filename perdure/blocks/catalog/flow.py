"""Blocks that steer values: branching, streaming, waiting and failing."""

import operator
from typing import Annotated, Any, Literal

from pydantic import Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs, Stream
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.waits import AwaitSignal, CallAgain
from perdure.graph.durations import Duration, seconds
from perdure.graph.model import Name
from perdure.graph.values import Json, kind_of, shown, spoken

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Value(Block, id="flow.value", effect="pure"):
    """Pass a value on: a constant, the meeting point of several wires, or an object built from parts."""

    class Input(BlockInput):
        value: Any = None

    class Output(BlockOutput):
        value: Any

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "value", args.value


class If(Block, id="flow.if", effect="pure"):
    """Compare two values, and send a value down one of two branches."""

    class Input(BlockInput):
        left: Any
        op: Literal["==", "!=", "<", "<=", ">", ">=", "contains"] = Field(
            description="`contains` looks for `right` in a text, among a list's items or among an object's keys."
        )
        right: Any
        value: Any = Field(default=None, description="What to send. If unset, `left`.")

    class Output(BlockOutput):
        then: Branch[Any] = Field(description="The value, if the comparison holds.")
        else_: Branch[Any] = Field(alias="else", description="The value, if it does not.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        value = args.value if "value" in args.model_fields_set else args.left
        yield "then" if _holds(args.left, args.op, args.right) else "else", value


def _holds(left: Json, op: str, right: Json) -> bool:
    if op in ("==", "!="):
        return _same(left, right) == (op == "==")
    if op == "contains":
        if isinstance(left, list):
            return any(_same(item, right) for item in left)
        if isinstance(left, str | dict) and isinstance(right, str):
            return right in left
    elif {kind_of(left), kind_of(right)} <= {"integer", "number"} or kind_of(left) == kind_of(right) == "string":
        return bool(_ORDERINGS[op](left, right))
    sides = [
        f"{spoken(kind_of(v))} ({shown(v)})" if isinstance(v, str | int | float) else shown(v) for v in (left, right)
    ]
    message = f'The inputs "left" and "right" cannot be compared with {op}: one is {sides[0]}, the other {sides[1]}.'
    raise BlockError(message, code="invalid-input")


def _same(left: Json, right: Json) -> bool:
    """Equality as in JSON, where true is not 1."""
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(value, right[key]) for key, value in left.items())
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


class Iterate(Block, id="flow.iterate", effect="pure"):
    """Send a list's items one by one."""

    class Input(BlockInput):
        items: list[Any]

    class Output(BlockOutput):
        item: Stream[Any]
        index: Stream[int] = Field(description="The item's position, from 0.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        for index, item in enumerate(args.items):
            yield "item", item
            yield "index", index


class Sleep(Block, id="flow.sleep", effect="pure"):
    """Wait on a durable timer, then pass a value on."""

    class Input(BlockInput):
        duration: Duration
        value: Any = None

    class Output(BlockOutput):
        value: Any

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed and seconds(args.duration):
            raise CallAgain(seconds(args.duration))
        yield "value", args.value


class Wait(Block, id="flow.wait", effect="pure"):
    """Wait for a named signal to be sent to the run. Each signal ends one wait, and one that comes early is kept."""

    class Input(BlockInput):
        signal: Name
        timeout: Annotated[Duration | None, Field(description="How long to wait. If unset, without end.")] = None

    class Output(BlockOutput):
        payload: Branch[Any] = Field(description="What was sent with the signal.")
        expired: Branch[bool] = Field(description="`true`, if no signal came in time.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed:
            raise AwaitSignal(args.signal, None if args.timeout is None else seconds(args.timeout))
        yield ("expired", True) if ctx.timed_out else ("payload", ctx.memo)


class Fail(Block, id="flow.fail", effect="pure"):
    """Fail with the code `failed`."""

    class Input(BlockInput):
        message: str = "The graph failed on purpose."

    async def run(self, args: Input, ctx: Context) -> Outputs:
        raise BlockError(args.message, code="failed")
        yield
