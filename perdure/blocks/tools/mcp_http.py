"""The way to an MCP server over streamable HTTP, through the guarded network."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx2
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client

from perdure.blocks.catalog.http import _proof
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.network import Traffic, _place, status_failure

GOODBYE_SECONDS = 2


class HttpLink(httpx2.AsyncBaseTransport):
    def __init__(self, ctx: Context, url: str, max_bytes: int) -> None:
        self._url, self._max_bytes, self._credential = url, max_bytes, ctx.credential
        trusted = url if ctx.credential and ctx.credential.trusted else None
        self._counted = ctx._world.network.transport(ctx._traffic, trusted)
        self._uncounted = ctx._world.network.transport(Traffic(), trusted)
        self.failure: BlockError | None = None
        """What was wrong with the answer to the latest request, of which the SDK would tell too little."""

    def remark(self) -> str:
        return ""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        headers = httpx2.Headers({"User-Agent": "perdure"})
        if (credential := self._credential) and (credential.api_key or credential.password or credential.headers):
            headers.update(_proof(credential))
        headers["Accept-Encoding"] = "identity"  # So that the bound on bytes is one on memory.
        async with httpx2.AsyncClient(transport=self, headers=headers, timeout=None, trust_env=False) as http:
            yield streamable_http_client(self._url, http_client=http, max_sse_event_size=None)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        message = json.loads(await request.aread()) if request.method == "POST" else {}
        asked = message.get("method") if "id" in message else None
        if asked:
            self.failure = None
        async with asyncio.timeout(GOODBYE_SECONDS if request.method == "DELETE" else None):
            response = await (self._counted if asked == "tools/call" else self._uncounted).handle_async_request(request)
        response.request = request
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream, self._max_bytes, self if asked else None)
        if request.method == "DELETE":
            await response.aclose()
            return httpx2.Response(204)
        if fault := self._unusable(request, response):
            await response.aclose()
            if request.method == "POST":
                raise fault
            return httpx2.Response(405)
        if asked and response.is_error:
            async with aclosing(response):
                await response.aread()
            self.failure = status_failure(response, response.text[:100_000])
            if response.status_code == 404 and "mcp-session-id" in request.headers:
                self.failure = TryAgain("The MCP server has forgotten the session.", code="mcp-error")
            return httpx2.Response(response.status_code, headers=response.headers, content=response.content)
        return response

    def _unusable(self, request: httpx2.Request, response: httpx2.Response) -> BlockError | None:
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            return BlockError("The MCP server compressed its answer, although it was asked not to.", code="mcp-error")
        if not response.has_redirect_location:
            return None
        target = request.url.join(response.headers["Location"])
        same_origin = (target.scheme, target.netloc) == (request.url.scheme, request.url.netloc)
        if self._credential is None and same_origin and response.status_code in (307, 308):
            return None
        where = "the credential's base URL" if self._credential else '"url"'
        message = f"The MCP server redirects to {_place(target)}. If that is the server, give it as {where}."
        return BlockError(message, code="redirected")


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int, link: HttpLink | None) -> None:
        self._stream, self._max_bytes, self._link = stream, max_bytes, link

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._max_bytes:
                message = f"The MCP server's answer is larger than {self._max_bytes // 10**6} MB."
                failure = BlockError(message, code="too-large")
                if self._link:
                    self._link.failure = failure
                raise failure
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
