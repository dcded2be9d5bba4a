"""What every block that calls a model shares: its inputs, what is held for a call, and the paid call itself."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from decimal import Decimal
from typing import Annotated, Any, Literal

import httpx2
from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator

from perdure.blocks import model_failures
from perdure.blocks.block import NOT_FOR_MODELS, Block, BlockInput, Template
from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError, TryAgain, Uncertain
from perdure.blocks.images import MAX_IMAGES, ImageUrl, load_image
from perdure.blocks.network import failure_of
from perdure.blocks.providers import Provider
from perdure.graph.explain import listed, mistake
from perdure.graph.values import Json, shown
from perdure.llm import calls, media, prices
from perdure.llm.catalogue import objection
from perdure.llm.exchange import (
    BrokenStream,
    Effort,
    Endpoint,
    ErrorInReply,
    Message,
    Oversized,
    Request,
    Tool,
    UnreadableReply,
    Usage,
    size_of,
)
from perdure.llm.providers import PROVIDERS, provider_of

providers = {
    name: Provider(
        name,
        provider.key_variable,
        needs=frozenset(["secret" if provider.base_url else "base_url"]),
        kinds=("api_key",),
    )
    for name, provider in PROVIDERS.items()
}
_looked_up: deque[str] = deque(maxlen=100)


def model_name(model: str) -> str:
    if provider_of(model) is None:
        hint = f"Write provider/name, such as openai/gpt-5-mini. The providers are {listed(PROVIDERS)}."
        raise mistake(f"{shown(model)} is not a model.", hint)
    return model


ModelName = Annotated[str, AfterValidator(model_name)]


def _tuning(schema: dict[str, Json]) -> None:
    for name in ModelInput.model_fields.keys() - {"model"}:
        schema["properties"][name][NOT_FOR_MODELS] = True


class ModelInput(BlockInput):
    model_config = ConfigDict(json_schema_extra=_tuning)

    # Each parameter is checked against those above it.
    model: ModelName = Field(description="`provider/name`.")
    fallback: list[ModelName] = Field(default=[], max_length=10, description="Models to try in turn if it fails.")
    api: Literal["chat", "responses"] | None = Field(default=None, description="Which of OpenAI's protocols to use.")
    max_tokens: int = Field(
        default=4096, ge=1, le=1_000_000, description="The longest reply, reasoning included. It bounds the cost."
    )
    reasoning: Effort | None = Field(default=None, description="How hard the model thinks first.")
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    stop: list[Annotated[str, Field(min_length=1)]] | None = Field(
        default=None, max_length=4, description="Texts at which the reply ends."
    )
    cache: bool = Field(default=False, description="Have Anthropic cache the prompt. The others do so unasked.")
    stream: bool = Field(default=True, description="Show the reply as it comes.")

    @field_validator("max_tokens", "reasoning", "temperature", "top_p", "stop", "images", check_fields=False)
    @classmethod
    def _taken(cls, value: Any, info: ValidationInfo) -> Any:
        for model in [info.data.get("model"), *info.data.get("fallback", ())] if value not in (None, []) else ():
            if model and (found := objection(model, str(info.field_name), value, info.data)):
                raise mistake(*found)
        return value

    async def request(
        self,
        ctx: Context,
        messages: Sequence[Message],
        *,
        system: str = "",
        tools: Sequence[Tool] = (),
        schema: Json = None,
    ) -> Request:
        options = {name: getattr(self, name) for name in ModelInput.model_fields if name != "fallback"}
        request = Request(messages=messages, system=system, tools=tools, schema=schema, **options)
        known = await limits(self.model, ctx)
        most = min(self.max_tokens, known.max_output or self.max_tokens)
        if "max_tokens" in self.model_fields_set:
            if most < self.max_tokens:
                raise BlockError(
                    f"{self.model} writes at most {most:,} tokens. Lower max_tokens.", code="invalid-input"
                )
        elif (window := known.context_window) and most > window // 4:  # Some servers count it against the window.
            most = min(most, max(window - request.most_usage().input_tokens, window // 4, 1))
        return replace(request, max_tokens=most)


class PromptInput(ModelInput):
    prompt: Template
    system: Template = ""
    values: dict[str, Any] = Field(default={}, description="The names that `prompt` and `system` can use.")
    images: list[File | ImageUrl] = Field(default=[], max_length=MAX_IMAGES, description="Files or URLs.")

    async def opening(self, ctx: Context) -> Message:
        return Message("user", self.prompt, tuple([await load_image(source, ctx) for source in self.images]))


class ModelBlock(Block):
    @classmethod
    def provider_of(cls, inputs: Mapping[str, Json]) -> Provider | None:
        provider = provider_of(model) if isinstance(model := inputs.get("model"), str) else None
        return providers[provider.name] if provider else None

    @classmethod
    def providers(cls) -> Sequence[Provider]:
        return list(providers.values())

    @classmethod
    def fallbacks(cls, inputs: Mapping[str, Json]) -> Sequence[dict[str, Json]]:
        models = inputs.get("fallback")
        return [{"model": model} for model in models] if isinstance(models, list) else ()


async def limits(model: str, ctx: Context) -> prices.Limits:
    return prices.limits(model, await _own_price(model, ctx))


async def most_cost(request: Request, ctx: Context) -> Decimal | None:
    await _prepare(request.model, ctx)
    return prices.most_cost(request, await _own_price(request.model, ctx))


async def converse(request: Request, ctx: Context) -> Message:
    """The model's whole reply, paid for. It may be empty."""
    await ctx.own_price(request.model)  # So that no outage comes between a reply and its charge.
    with billed(request.model, ctx) as endpoint:
        reply = await calls.complete(request, endpoint, ctx.http, ctx.stream)
    await charge(request.model, reply.usage, ctx)
    if reply.ending == "refused":
        raise BlockError(f"The model refused. {reply.message.text}".strip(), code="model-refused")
    if reply.ending == "cut-off":
        raise BlockError(f"The reply was cut off at {request.max_tokens:,} tokens. Raise max_tokens.", code="cut-off")
    if reply.ending == "context-too-long":
        raise BlockError("The reply filled the model's context window. Shorten the request.", code="context-too-long")
    return reply.message


async def answer(request: Request, ctx: Context) -> str:
    """The model's whole answer. Anything less is a failure."""
    if not (text := (await converse(request, ctx)).text).strip():
        raise TryAgain("The model's reply was empty.", code="empty-reply")
    return text


async def most_embedding_cost(model: str, texts: Sequence[str], ctx: Context) -> Decimal | None:
    return await cost_of(model, Usage(sum(size_of(text) + 4 for text in texts), 0), ctx)


async def embed(model: str, texts: Sequence[str], ctx: Context, *, dimensions: int | None = None) -> list[list[float]]:
    """One vector for each text, paid for."""
    if model.startswith("anthropic/"):
        raise BlockError("Anthropic has no embedding models. Try openai/text-embedding-3-small.", code="invalid-input")
    if not all(texts):
        raise BlockError("An empty text has no embedding. Leave it out.", code="invalid-input")
    vectors: list[list[float]] = []
    for batch in media.batches(texts):
        with billed(model, ctx) as endpoint:
            found, usage = await media.embed(model, batch, dimensions, endpoint, ctx.http)
        await charge(model, usage, ctx)
        vectors += found
    return vectors


async def cost_of(model: str, usage: Usage, ctx: Context) -> Decimal | None:
    await _prepare(model, ctx)
    return prices.cost(model, usage, await _own_price(model, ctx))


async def charge(model: str, usage: Usage | None, ctx: Context) -> None:
    if usage is None:
        ctx._meter.estimated = True
        return
    rare = ("cache_write_tokens", "image_tokens")
    ctx._meter.tokens.update({kind: count for kind, count in asdict(usage).items() if count or kind not in rare})
    if (cost := await cost_of(model, usage, ctx)) is not None:
        ctx.charge(cost)


async def _own_price(model: str, ctx: Context) -> prices.Price | None:
    """Also has the published one looked up off the loop, which is slow only the first time."""
    if model not in _looked_up:
        await asyncio.to_thread(prices.limits, model, None)
        _looked_up.append(model)
    return await ctx.own_price(model)


async def _prepare(model: str, ctx: Context) -> None:
    await calls.load_sdk(model)
    ctx._meter.model = model


@contextmanager
def billed(model: str, ctx: Context) -> Iterator[Endpoint]:
    """Surrounds one request. If it fails, the failure is sorted, and its cost is unknown unless surely nothing."""
    provider, meter = PROVIDERS[model.partition("/")[0]], ctx._meter
    endpoint = Endpoint((ctx.credential and ctx.credential.base_url) or provider.base_url or "", ctx.api_key)
    unknown = True
    try:
        yield endpoint
        unknown = False
    except httpx2.HTTPStatusError as error:
        unknown = False  # Providers do not bill a request that they answer with an error.
        raise model_failures.of_response(error.response) from None
    except ErrorInReply as error:
        unknown = error.begun
        raise model_failures.of_error(error.error) from None
    except httpx2.HTTPError as error:
        unknown = isinstance(failure := failure_of(error), Uncertain)
        raise failure from None
    except BlockError as error:
        unknown = error.code != "address-refused"
        raise
    except BrokenStream:
        raise Uncertain("The reply broke off before its end.", code="connection-lost") from None
    except Oversized:
        raise BlockError(f"The reply is larger than {calls.MAX_REPLY_BYTES // 10**6} MB.", code="too-large") from None
    except UnreadableReply:
        message = f"The reply is not in the format of {provider.name}. Check the credential's base_url."
        raise Uncertain(message, code="bad-reply") from None
    finally:
        meter.estimated |= unknown
        ctx.charge(0)
