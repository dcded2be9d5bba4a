"""What the blocks that embed share: the model is a provider's, or the local one, which is free."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator

from perdure.blocks import local_embeddings, models
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.providers import Provider
from perdure.graph.explain import mistake
from perdure.graph.values import shown
from perdure.llm.media import batches

LOCAL = local_embeddings.MODEL
_LOCAL_READS = 32_000
"""Characters. The model reads far fewer, but would split all of a text into tokens first."""


def _embedder(model: str) -> str:
    if model == LOCAL:
        return model
    if model.startswith(("local/", "anthropic/")):
        hint = f"Use {LOCAL}, or one such as openai/text-embedding-3-small."
        raise mistake(f"{shown(model)} is not an embedding model.", hint)
    return models.model_name(model)


Embedder = Annotated[str, AfterValidator(_embedder)]


class MayEmbed(models.ModelBlock):
    @classmethod
    def providers(cls) -> Sequence[Provider]:
        """With one that needs nothing, since these blocks work without a credential."""
        return [*super().providers(), Provider("local")]


async def most_cost(model: str | None, texts: Sequence[str], ctx: Context) -> Decimal | None:
    return await models.most_embedding_cost(model, texts, ctx) if model and model != LOCAL else Decimal(0)


async def embed(model: str, texts: Sequence[str], ctx: Context, *, dimensions: int | None = None) -> list[list[float]]:
    if model != LOCAL:
        return await models.embed(model, texts, ctx, dimensions=dimensions)
    if not all(texts):
        raise BlockError("An empty text has no embedding. Leave it out.", code="invalid-input")
    # In batches, so that other steps get their turn at the one thread, and a cancel frees it.
    starts = [text[:_LOCAL_READS] for text in texts]
    return [vector for batch in batches(starts) for vector in await local_embeddings.embed(batch)]
