"""Blocks that ask a model for something other than text."""

import math
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from perdure.blocks import models
from perdure.blocks.block import BlockInput, BlockOutput, Branch, Outputs, Template
from perdure.blocks.catalog._embedding import LOCAL, Embedder, MayEmbed, embed, most_cost
from perdure.blocks.context import Context, File
from perdure.blocks.models import ModelBlock, ModelName
from perdure.graph.explain import mistake
from perdure.llm import media
from perdure.llm.exchange import Usage, size_of

_MAX_TEXTS = 2048
# OpenAI publishes no limit. This is above its figures for 1024x1024 at high quality, and is scaled with the area.
_IMAGE_TOKENS = 8000


def _draws(model: str) -> str:
    if not model.startswith(("openai/", "compatible/", "ollama/")):
        raise mistake(f"{model.partition('/')[0]} has no API for images.", "Use a model of openai or compatible.")
    return model


def _texts(text: str | list[str]) -> str | list[str]:
    if isinstance(text, list) and len(text) > _MAX_TEXTS:
        raise mistake(f"There are over {_MAX_TEXTS:,} texts.", "Embed them in batches, with flow.each.")
    return text


class Embed(MayEmbed, id="ai.embed", effect="repeatable"):
    """Turn a text, or each of a list of texts, into a vector."""

    class Input(BlockInput):
        model: Embedder = Field(description=f"`provider/name` or `{LOCAL}`.")
        text: Annotated[str | list[str], AfterValidator(_texts)]
        dimensions: int | None = Field(default=None, ge=1, le=16_000, description="For a model that can shorten them.")

        @field_validator("dimensions")
        @classmethod
        def _can_shorten(cls, dimensions: int | None, info: ValidationInfo) -> int | None:
            if dimensions and info.data.get("model") == LOCAL:
                raise mistake(f"{LOCAL} cannot shorten its vectors.", 'Remove "dimensions".')
            return dimensions

        def texts(self) -> list[str]:
            return [self.text] if isinstance(self.text, str) else self.text

    class Output(BlockOutput):
        vector: Branch[list[float]] = Field(description="If one text was given.")
        vectors: Branch[list[list[float]]] = Field(description="If a list was.")

    def sample(self, args: Input) -> dict[str, Any]:
        vector, count = {"type": "array", "items": {"type": "number"}}, len(args.texts())
        vectors = {"type": "array", "items": vector, "minItems": count, "maxItems": count}
        return {"vector": vector} if isinstance(args.text, str) else {"vectors": vectors}

    async def most_cost(self, args: Input, ctx: Context) -> Decimal | None:
        return await most_cost(args.model, args.texts(), ctx)

    async def run(self, args: Input, ctx: Context) -> Outputs:
        vectors = await embed(args.model, args.texts(), ctx, dimensions=args.dimensions)
        yield ("vector", vectors[0]) if isinstance(args.text, str) else ("vectors", vectors)


def _size(size: str) -> str:
    sides = size.split("x")
    if len(sides) != 2 or not all(side.isascii() and side.isdigit() and len(side) <= 4 for side in sides):
        raise mistake("A size is WIDTHxHEIGHT.", "Try 1024x1024, 1536x1024 or 1024x1536.")
    return size


class Draw(ModelBlock, id="ai.image", effect="repeatable"):
    """Ask a model for an image, and store it as a file."""

    class Input(BlockInput):
        model: Annotated[ModelName, AfterValidator(_draws)] = Field(description="`provider/name`.")
        prompt: Template
        values: dict[str, Any] = Field(default={}, description="The names that `prompt` can use.")
        size: Annotated[str, AfterValidator(_size)] | None = Field(default=None, description="Such as `1024x1024`.")
        quality: Literal["low", "medium", "high"] | None = None

    class Output(BlockOutput):
        image: File

    async def most_cost(self, args: Input, ctx: Context) -> Decimal | None:
        area = math.prod(map(int, (args.size or "1536x1024").split("x")))
        tokens = math.ceil(_IMAGE_TOKENS * max(area / 1024**2, 1))
        return await models.cost_of(args.model, Usage(size_of(args.prompt) + 200, tokens, image_tokens=tokens), ctx)

    async def run(self, args: Input, ctx: Context) -> Outputs:
        with models.billed(args.model, ctx) as endpoint:
            content, usage = await media.draw(args.model, args.prompt, args.size, args.quality, endpoint, ctx.http)
        await models.charge(args.model, usage, ctx)
        yield "image", await ctx.write(f"image.{media.image_format(content)}", content)
