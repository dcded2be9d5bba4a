"""Blocks that call a language model."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import httpx2
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs, Template
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError, TryAgain, Uncertain
from perdure.blocks.network import status_failure
from perdure.blocks.providers import Provider
from perdure.graph.explain import listed, mistake
from perdure.graph.schemas import of_input
from perdure.graph.values import Json, flaw, shown
from perdure.llm import calls, prices
from perdure.llm.exchange import Endpoint, Request, UnreadableReply, Usage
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


def model_name(model: str) -> str:
    if provider_of(model) is None:
        hint = f"Write provider/name, such as openai/gpt-5-mini. The providers are {listed(PROVIDERS)}."
        raise mistake(f"{shown(model)} is not a model.", hint)
    return model


class _Prompt(BlockInput):
    model: Annotated[str, AfterValidator(model_name)] = Field(description="`provider/name`.")
    prompt: Template
    system: Template = ""
    values: dict[str, Any] = Field(default={}, description="The names that `prompt` and `system` can use.")
    max_tokens: int = Field(
        default=4096, ge=1, le=1_000_000, description="The longest reply, reasoning included. It bounds the cost."
    )

    def request(self) -> Request:
        return Request(self.model, self.prompt, self.system, self.max_tokens)


class _ModelBlock(Block):
    @classmethod
    def provider_of(cls, inputs: Mapping[str, Json]) -> Provider | None:
        provider = provider_of(model) if isinstance(model := inputs.get("model"), str) else None
        return providers[provider.name] if provider else None

    @classmethod
    def providers(cls) -> Sequence[Provider]:
        return list(providers.values())

    async def most_cost(self, args: _Prompt, ctx: Context) -> Decimal | None:
        await calls.load_sdk(args.model)
        ctx._meter.model = args.model
        return await _cost(args.model, args.request().most_usage(), ctx)


async def _cost(model: str, usage: Usage, ctx: Context) -> Decimal | None:
    return await asyncio.to_thread(prices.cost, model, usage, await ctx.own_price(model))


async def _answer(request: Request, ctx: Context) -> str:
    """The model's whole answer, paid for. Anything less is a failure."""
    provider = PROVIDERS[request.model.partition("/")[0]]
    base_url = (ctx.credential and ctx.credential.base_url) or provider.base_url or ""
    try:
        reply = await calls.complete(request, Endpoint(base_url, ctx.api_key), ctx.http)
    except httpx2.HTTPStatusError as error:
        ctx.charge(0)  # Providers do not bill a request that they answer with an error.
        raise status_failure(error.response, error.response.text) from None
    except UnreadableReply:
        message = f"The reply is not in the format of {provider.name}. Check the credential's base_url."
        raise Uncertain(message, code="bad-reply") from None
    if reply.usage is None:
        ctx._meter.estimated = True
    else:
        ctx._meter.tokens.update(asdict(reply.usage))
        if (cost := await _cost(request.model, reply.usage, ctx)) is not None:
            ctx.charge(cost)
    text = reply.text.encode(errors="replace").decode()
    if reply.ending == "refused":
        raise BlockError(f"The model refused. {text}".strip(), code="model-refused")
    if reply.ending == "cut-off":
        raise BlockError(f"The reply was cut off at {request.max_tokens:,} tokens. Raise max_tokens.", code="cut-off")
    if not text.strip():
        raise TryAgain("The model's reply was empty.", code="empty-reply")
    return text


class Generate(_ModelBlock, id="ai.generate", effect="repeatable"):
    """Ask a model for text."""

    class Input(_Prompt):
        pass

    class Output(BlockOutput):
        text: str

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "text", await _answer(args.request(), ctx)


class _Field(BlockInput):
    type: Literal["string", "number", "integer", "boolean", "list", "object", "any"]
    description: str = ""


def _json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    import jsonschema

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise mistake(f"This is not a JSON Schema: {error.message[:200]}.", f"Correct {error.json_path}.") from None
    return schema


class Extract(_ModelBlock, id="ai.extract", effect="repeatable"):
    """Ask a model for data of a given shape. A reply of another shape is never passed on."""

    class Input(_Prompt):
        fields: dict[str, Annotated[_Field, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)]] = (
            Field(default={}, description="`name: type`, or `name: {type, description}`. All are required.")
        )
        schema_: Annotated[dict[str, Any], AfterValidator(_json_schema)] = Field(
            default={}, alias="schema", description="A JSON Schema, in place of `fields`."
        )

        @model_validator(mode="after")
        def _one_shape(self) -> Self:
            if bool(self.fields) == bool(self.schema_):
                raise mistake('ai.extract needs exactly one of "fields" and "schema".', "Try fields: {name: string}.")
            return self

        def request(self) -> Request:
            properties = {
                name: of_input(field.type) | ({"description": field.description} if field.description else {})
                for name, field in self.fields.items()
            }
            shape = {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
            return Request(self.model, self.prompt, self.system, self.max_tokens, self.schema_ or shape)

    class Output(BlockOutput):
        data: Any

    async def run(self, args: Input, ctx: Context) -> Outputs:
        request = args.request()
        text = (await _answer(request, ctx)).strip()
        fenced = re.fullmatch(r"```\w*\n(.*)```", text, re.DOTALL)
        try:
            data = json.loads(fenced[1] if fenced else text)
        except (ValueError, RecursionError):
            raise TryAgain(f"The model's reply is not JSON: {text}", code="bad-reply") from None
        if args.fields and isinstance(data, dict):
            data = {name: data[name] for name in args.fields if name in data}
        if reason := flaw(data) or await ctx._world.confined.misfit(request.schema, data):
            raise TryAgain(f"The model's reply does not have the shape asked for ({reason}).", code="bad-reply")
        yield "data", data
