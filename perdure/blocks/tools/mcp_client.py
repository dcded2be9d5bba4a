"""One conversation with an MCP server, for one attempt of a step.

Only `tools/call` counts as a change in the attempt's traffic, from when it is sent until the server refuses it or
reports an error. That count alone decides whether a failure is safe to retry.
"""

import asyncio
import base64
import json
import logging
import mimetypes
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TypeVar

import httpx2
from mcp import Client, MCPError, types
from pydantic import ValidationError

from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError, TryAgain, Uncertain
from perdure.blocks.network import failure_of
from perdure.blocks.secrets import Redactor, secrets_of
from perdure.blocks.tools.mcp_http import HttpLink
from perdure.blocks.tools.mcp_stdio import StdioLink
from perdure.graph.explain import suggest
from perdure.graph.values import Json, flaw, shown

CONNECT_SECONDS = 60
MAX_MESSAGE_BYTES = 20_000_000
MAX_TOOLS = 1000
MAX_PAGES = 200
MAX_LISTING_BYTES = 4_000_000
MAX_FILES = 100

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH, types.URL_ELICITATION_REQUIRED)
_US = types.Implementation(name="perdure", version=version("perdure"))
_T = TypeVar("_T")

for _name in ("mcp.client", "mcp.shared", "client"):  # The SDK logs what servers send, which may echo a secret.
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


@dataclass
class Answer:
    text: str = ""
    data: Json = None
    files: list[tuple[str, bytes]] = field(default_factory=list)


class Server:
    def __init__(self, ctx: Context, url: str | None) -> None:
        """Without a URL, it is the program that the credential names."""
        self._ctx = ctx
        self._redact = Redactor(*secrets_of(ctx.credential)) if ctx.credential else Redactor()
        self._link = HttpLink(ctx, url, MAX_MESSAGE_BYTES) if url else StdioLink(ctx, self._redact, MAX_MESSAGE_BYTES)

    async def tools(self) -> list[Json]:
        async def ready(tools: dict[str, Json], client: Client) -> list[Json]:
            return list(tools.values())

        return await self._converse(None, ready)

    async def call(self, name: str, arguments: dict[str, Json]) -> Answer:
        async def ready(tools: dict[str, Json], client: Client) -> object:
            if name not in tools:
                hint = suggest(name, tools, "Its tools are") if tools else "It has none."
                raise BlockError(f"The MCP server has no tool {shown(name)}. {hint}", code="unknown-tool")
            meta: Json = {"perdure/idempotency-key": self._ctx.idempotency_key}
            # `Client.call_tool` would send the call again after some answers. The session never does.
            return await client.session.call_tool(name, arguments, meta=meta, allow_input_required=True)

        result = await self._converse(name, ready)
        if not isinstance(result, types.CallToolResult):
            raise self._refused(f'The tool "{name}" asks for further input, which a step cannot give.')
        if result.is_error:
            raise self._refused(_text(result) or f'The tool "{name}" failed, and did not say why.')
        data = None if flaw(result.structured_content) else result.structured_content
        return Answer(_text(result), data, await asyncio.to_thread(_files, name, result, self._redact))

    async def _converse(self, wanted: str | None, ready: Callable[[dict[str, Json], Client], Awaitable[_T]]) -> _T:
        results: list[_T] = []
        try:
            async with self._link.opened() as transport, asyncio.timeout(CONNECT_SECONDS) as limit:
                client = Client(transport, client_info=_US, cache=None, validate_tool_results=False)
                async with client:
                    # Also before a call: the listing tells the SDK which arguments must be sent as headers too.
                    tools = await _listing(client, wanted)
                    limit.reschedule(None)
                    results.append(await ready(tools, client))
        except Exception as error:
            if not results:  # A fault in saying goodbye takes nothing from an answer.
                raise self._sorted(error) from None
        return results[0]

    def _refused(self, message: str) -> BlockError:
        self._ctx._traffic.changes = 0
        return BlockError(message, code="tool-error")

    def _sorted(self, error: Exception) -> BlockError:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        sent = self._ctx._traffic.changes > 0
        failure = error if isinstance(error, BlockError) else self._link.failure
        if failure is None and isinstance(error, httpx2.HTTPError):
            failure = failure_of(error)
        if failure is None:
            if sent and isinstance(error, MCPError) and error.code in _REFUSALS:
                return self._refused(f"The MCP server refused the call: {error.message}")
            stage = "The call to the MCP server failed" if sent else "Could not start talking to the MCP server"
            failure = TryAgain(f"{stage}: {_reason(error)}.{self._link.remark()}", code="mcp-error")
        if isinstance(failure, TryAgain):
            return (Uncertain if sent else TryAgain)(failure.message, code=failure.code, after=failure.after)
        return failure


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it was not ready within {CONNECT_SECONDS} seconds"
    if isinstance(error, ValidationError) or (isinstance(error, MCPError) and error.code == types.PARSE_ERROR):
        return "its answer does not follow the protocol"  # The details quote a part of it, and so could cut a secret.
    return str(error).rstrip(".") or type(error).__name__


async def _listing(client: Client, wanted: str | None) -> dict[str, Json]:
    """All of the server's tools, or as many pages as it takes to find one."""
    tools: dict[str, Json] = {}
    cursor, size = None, 0
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return tools
            raise
        for tool in page.tools:
            tools[tool.name] = {
                "name": tool.name,
                "description": tool.description or tool.title or "",
                "input_schema": tool.input_schema,
                "read_only": bool(tool.annotations and tool.annotations.read_only_hint),
            }
            size += len(json.dumps(tools[tool.name]))
        if wanted in tools:
            return tools
        if len(tools) > MAX_TOOLS or size > MAX_LISTING_BYTES:
            break
        if not (cursor := page.next_cursor):
            return tools
    limits = f"{MAX_TOOLS:,} tools, {MAX_PAGES} pages or {MAX_LISTING_BYTES // 10**6} MB"
    raise BlockError(f"The MCP server's list of tools is longer than {limits}.", code="too-large")


def _text(result: types.CallToolResult) -> str:
    parts = []
    for part in result.content:
        match part:
            case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink():
                parts.append(f"{part.name}: {part.uri}")
    if not parts and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(parts)


def _files(tool: str, result: types.CallToolResult, redact: Redactor) -> list[tuple[str, bytes]]:
    files: dict[str, bytes] = {}
    for part in result.content:
        match part:
            case types.ImageContent() | types.AudioContent():
                encoded, kind, name = part.data, part.mime_type, ""
            case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
                encoded, kind = blob.blob, blob.mime_type or ""
                name = redact(str(blob.uri)).partition("?")[0].rpartition("/")[2]
            case _:
                continue
        if len(files) == MAX_FILES:
            raise BlockError(f'The tool "{tool}" gave more than {MAX_FILES} files.', code="too-large")
        try:
            content = base64.b64decode(encoded)
        except ValueError:
            raise BlockError(f'The tool "{tool}" gave a file that is not base64.', code="mcp-error") from None
        name = re.sub(r"[^\w.-]+", "_", name or tool + (mimetypes.guess_extension(kind) or ""))[-100:].lstrip(".")
        while not name or name in files:
            name = f"{len(files) + 1}-{name}"
        files[name] = redact(content.decode("latin-1")).encode("latin-1")
    return list(files.items())
