"""Blocks that keep values under keys, from one run to the next."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs
from perdure.blocks.context import Context
from perdure.blocks.storage import KeyScope, check_size
from perdure.graph.durations import PositiveDuration, seconds
from perdure.graph.explain import mistake

MAX_KEY = 10_000
MAX_VALUE_BYTES = 256_000

_Ttl = Annotated[
    PositiveDuration | None, Field(description="How long the key lasts, such as `30d`. If unset, for good.")
]


def _fit_key(key: str | int) -> str | int:
    if not 0 < len(str(key)) <= MAX_KEY:
        raise mistake(f"A key must have from 1 to {MAX_KEY:,} characters.", "Use an id or an address.")
    return key


class _Keyed(BlockInput):
    key: Annotated[str | int, AfterValidator(_fit_key)] = Field(description="Letter case counts; 7 is the same as `7`.")
    scope: KeyScope = Field(default="graph", description="Who shares the key. `user` is whoever started the run.")


class GetValue(Block, id="store.get", effect="repeatable"):
    """Read the value that is kept under a key."""

    class Input(_Keyed):
        default: Any = Field(default=None, description="The value if there is no such key.")

    class Output(BlockOutput):
        value: Any
        found: bool

    async def run(self, args: Input, ctx: Context) -> Outputs:
        found = await ctx._store.get(args.scope, str(args.key))
        yield "value", found[0] if found else args.default
        yield "found", bool(found)


class SetValue(Block, id="store.set", effect="repeatable", sensitive=True):
    """Keep a value under a key, in place of any that is there."""

    class Input(_Keyed):
        value: Any
        ttl: _Ttl = None

    class Output(BlockOutput):
        value: Any

    async def run(self, args: Input, ctx: Context) -> Outputs:
        await check_size("value", args.value, MAX_VALUE_BYTES)
        ttl = seconds(args.ttl) if args.ttl else None
        await ctx._store.set(ctx.idempotency_key, args.scope, str(args.key), args.value, ttl, overwrite=True)
        yield "value", args.value


class DeleteValue(Block, id="store.delete", effect="repeatable", sensitive=True):
    """Delete a key and its value. `store.seen` then takes the key for new."""

    class Input(_Keyed):
        pass

    class Output(BlockOutput):
        deleted: bool = Field(description="False if there was no such key.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "deleted", await ctx._store.delete(ctx.idempotency_key, args.scope, str(args.key))


class SeenBefore(Block, id="store.seen", effect="repeatable"):
    """Pass a value on to `new` the first time that a key comes, and to `seen` after that.

    Of steps that race with one key, exactly one gets `new`. The key is then kept, with the value `true`.
    """

    class Input(_Keyed):
        value: Any = Field(default=None, description="What to pass on. If unset, the key.")
        ttl: _Ttl = None

    class Output(BlockOutput):
        new: Branch[Any]
        seen: Branch[Any]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        ttl = seconds(args.ttl) if args.ttl else None
        new = await ctx._store.set(ctx.idempotency_key, args.scope, str(args.key), True, ttl, overwrite=False)
        yield "new" if new else "seen", args.value if "value" in args.model_fields_set else args.key
