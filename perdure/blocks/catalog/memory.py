"""Blocks that remember texts, and find them again by their words or their meaning."""

import math
from decimal import Decimal
from typing import Annotated, Self
from uuid import UUID

from pydantic import AfterValidator, Field, model_validator

from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs
from perdure.blocks.catalog._embedding import LOCAL, Embedder, MayEmbed, embed, most_cost
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.storage import Embedding, Match, MemoryScope, Recalled, Tags, check_size
from perdure.graph.explain import mistake
from perdure.graph.values import Json, shown

MAX_TEXT = 32_000
MAX_DATA_BYTES = 32_000
_MAX_DIMENSIONS = 16_000  # pgvector's.


def _memory_id(text: str) -> str:
    try:
        return str(UUID(text))
    except ValueError:
        raise mistake(f"{shown(text)} is not a memory's id.", "Use an id that a memory block gave.") from None


_Model = Annotated[
    Embedder | None,
    Field(description=f"An embedding model: `provider/name` or `{LOCAL}`. If unset, words alone count."),
]


class _Scoped(BlockInput):
    scope: MemoryScope = Field(default="graph", description="Whose memories. `user` is whoever started the run.")


class _Filtered(_Scoped):
    tags: Tags = Field(default=[], description="Only memories that have all of these.")


async def _embedding(model: str | None, text: str, ctx: Context) -> Embedding | None:
    if model is None:
        return None
    await ctx._memories.check_vectors()
    [vector] = await embed(model, [text], ctx)
    if not 0 < (length := math.hypot(*vector)) < math.inf or len(vector) > _MAX_DIMENSIONS:
        raise BlockError(f"{model} gave a vector that cannot be compared. Use another model.", code="bad-reply")
    return Embedding(model, [part / length for part in vector])


class AddMemory(MayEmbed, id="memory.add", effect="repeatable"):
    """Remember a text."""

    class Input(_Scoped):
        text: str = Field(min_length=1, max_length=MAX_TEXT)
        tags: Tags = Field(default=[], description="Labels to filter by.")
        data: Json = Field(default=None, description="Anything to get back with the text. It is not searched.")
        model: _Model = None

    class Output(BlockOutput):
        id: str

    async def most_cost(self, args: Input, ctx: Context) -> Decimal | None:
        return await most_cost(args.model, [args.text], ctx)

    async def run(self, args: Input, ctx: Context) -> Outputs:
        await check_size("data", args.data, MAX_DATA_BYTES)
        embedding, once = await _embedding(args.model, args.text, ctx), ctx.idempotency_key
        add = ctx._memories.add
        yield "id", await ctx._patiently(lambda: add(once, args.scope, args.text, args.tags, args.data, embedding))


class SearchMemories(MayEmbed, id="memory.search", effect="repeatable"):
    """Find the memories that best match a query.

    Those that were added with the same `model` are compared by meaning, and all others by their words.
    """

    class Input(_Filtered):
        query: str = Field(min_length=1, max_length=8000)
        limit: int = Field(default=5, ge=1, le=200)
        model: _Model = None

    class Output(BlockOutput):
        memories: list[Match] = Field(description="The best first.")
        by_words: int = Field(description="How many memories could be searched only by their words.")

    async def most_cost(self, args: Input, ctx: Context) -> Decimal | None:
        return await most_cost(args.model, [args.query], ctx)

    async def run(self, args: Input, ctx: Context) -> Outputs:
        embedding, search = await _embedding(args.model, args.query, ctx), ctx._memories.search
        found, by_words = await ctx._patiently(lambda: search(args.scope, args.tags, args.query, embedding, args.limit))
        yield "memories", found
        yield "by_words", by_words


class ListMemories(Block, id="memory.list", effect="repeatable"):
    """List memories, newest first."""

    class Input(_Filtered):
        limit: int = Field(default=50, ge=1, le=200)
        after: str | None = Field(default=None, description="The `next` of the page before.")

    class Output(BlockOutput):
        memories: list[Recalled]
        next: Branch[str] = Field(description="Given if there are more.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        found, cursor = await ctx._memories.listing(args.scope, args.tags, args.after, args.limit)
        yield "memories", found
        if cursor:
            yield "next", cursor


class LatestMemory(Block, id="memory.latest", effect="repeatable"):
    """Give the newest memory."""

    class Input(_Filtered):
        pass

    class Output(BlockOutput):
        memory: Branch[Recalled]
        none: Branch[bool] = Field(description="Given if there is no memory.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        found, _ = await ctx._memories.listing(args.scope, args.tags, None, 1)
        yield ("memory", found[0]) if found else ("none", True)


class Forget(Block, id="memory.forget", effect="repeatable", sensitive=True):
    """Forget one memory of a scope, those with some tags, or all of them."""

    class Input(_Filtered):
        id: Annotated[str, AfterValidator(_memory_id)] | None = None
        all: bool = False

        @model_validator(mode="after")
        def _says_which(self) -> Self:
            if [self.id is not None, bool(self.tags), self.all].count(True) != 1:
                raise mistake('memory.forget needs exactly one of "id", "tags" and "all".', "Say what to forget.")
            return self

    class Output(BlockOutput):
        count: int

    async def run(self, args: Input, ctx: Context) -> Outputs:
        one = UUID(args.id) if args.id else None
        yield "count", await ctx._memories.forget(ctx.idempotency_key, args.scope, args.tags, one)
