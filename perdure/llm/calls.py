"""Sends one request to a model. Nothing is retried here, and failures of HTTP surface as httpx2's own errors.

The SDKs sign, version and send each request, but are handed its body as bytes and give back the raw response: their
typed methods are slow over a long history, and cannot read plain JSON where they asked for a stream.
"""

import asyncio
import importlib
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx2
from pydantic_core import to_json

from perdure.graph.values import Json
from perdure.llm.exchange import BrokenStream, Endpoint, ErrorInReply, Oversized, Reply, Request, UnreadableReply
from perdure.llm.history import Encoded
from perdure.llm.providers import PROVIDERS
from perdure.llm.reading import Listener, Reader

MAX_REPLY_BYTES = 64_000_000
_MAX_ERROR_BYTES = 64_000
_DRAIN_SECONDS = 0.2

_loaded: dict[str, Any] = {}


async def _load(module: str) -> Any:
    if module not in _loaded:
        _loaded[module] = await asyncio.to_thread(importlib.import_module, module)
    return _loaded[module]


async def load_sdk(model: str) -> Any:
    """Takes a second or two the first time, and so is worth doing before any credit is held."""
    return await _load("anthropic" if model.startswith("anthropic/") else "openai")


def protocol_of(request: Request, endpoint: Endpoint) -> str:
    provider = PROVIDERS[request.model.partition("/")[0]]
    if provider.protocol == "messages":
        return "messages"
    at_openai = provider.name == "openai" and endpoint.base_url.rstrip("/") == provider.base_url
    return request.api or ("responses" if at_openai and not request.stop else "chat")  # Responses has no `stop`.


async def complete(request: Request, endpoint: Endpoint, http: httpx2.AsyncClient, listener: Listener) -> Reply:
    protocol = await _load(f"perdure.llm.{protocol_of(request, endpoint)}")
    reader: Reader = protocol.Reader(request, listener)
    if any(message.images for message in request.messages):
        body = await asyncio.to_thread(protocol.body, request)
    else:
        body = protocol.body(request)
    async with post(request.model, protocol.PATH, body, endpoint, http) as response:
        try:
            with readable():
                if response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
                    await _follow(response, reader)
                else:
                    reader.take_body(await whole_body(response))
                return reader.reply()
        except ErrorInReply as failure:
            failure.begun = reader.begun
            raise


@asynccontextmanager
async def post(
    model: str, path: str, body: dict[str, Json], endpoint: Endpoint, http: httpx2.AsyncClient
) -> AsyncIterator[httpx2.Response]:
    """A response of success, not yet read, and closed afterwards. What is None in `body` is not sent."""
    sdk = await load_sdk(model)
    make = sdk.AsyncAnthropic if sdk.__name__ == "anthropic" else sdk.AsyncOpenAI
    key = endpoint.api_key or "none"
    client = make(api_key=key, base_url=endpoint.base_url, max_retries=0, timeout=None, http_client=http)
    # The SDKs take these from the worker's environment, which is no workspace's to see.
    client.organization, client.project, client._custom_headers = None, None, {}
    content = _encoded(body)
    http.event_hooks["response"].append(_raise_for_status)
    try:
        async with aclosing(await client.post(path, cast_to=httpx2.Response, content=content, stream=True)) as response:
            yield response
    except sdk.APIConnectionError as error:
        raise error.__cause__ or error from None
    finally:
        http.event_hooks["response"].remove(_raise_for_status)


def _encoded(body: dict[str, Json]) -> bytes:
    members: list[bytes] = []  # Joined once, since each copy of a long history takes a millisecond.
    for name, value in body.items():
        if isinstance(value, Encoded) and value:
            members += [b'"%s":[%s' % (name.encode(), value[0]), *value[1:]]
            members[-1] += b"]"
        elif value is not None:
            members.append(b'"%s":%s' % (name.encode(), to_json(value)))
    members[0] = b"{" + members[0]
    members[-1] += b"}"
    return b",".join(members)


async def _raise_for_status(response: httpx2.Response) -> None:
    """Comes before the SDK's own check, which would read an error of any length."""
    if not response.is_success:
        content = (await _read(response, _MAX_ERROR_BYTES))[:_MAX_ERROR_BYTES]
        headers = {name: value for name, value in response.headers.items() if not name.startswith("content-")}
        read = httpx2.Response(response.status_code, headers=headers, content=content, request=response.request)
        raise httpx2.HTTPStatusError(read.reason_phrase, request=response.request, response=read)


async def _read(response: httpx2.Response, limit: int) -> bytes:
    """Stops once it has more than `limit` bytes."""
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > limit:
            break
    return bytes(content)


async def whole_body(response: httpx2.Response) -> Json:
    if len(content := await _read(response, MAX_REPLY_BYTES)) > MAX_REPLY_BYTES:
        raise Oversized
    return _unless_error(json.loads(content))


def _unless_error(body: Json) -> Json:
    if body.get("error"):
        raise ErrorInReply(body["error"])
    return body


async def _follow(response: httpx2.Response, reader: Reader) -> None:
    events, size = aiter(httpx2.EventSource(response, MAX_REPLY_BYTES)), 0
    async for event in events:
        if (size := size + len(event.data)) > MAX_REPLY_BYTES:
            raise Oversized
        if event.data.strip() == "[DONE]":
            reader.take_done()
        elif event.data:
            reader.take_event(_unless_error(json.loads(event.data)))
        if reader.over:
            break
    if not reader.whole:
        raise BrokenStream
    with suppress(Exception):  # The reply is whole, but only a connection that was read to its end is used again.
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in events:
                pass


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError, OverflowError) as error:
        raise UnreadableReply from error
