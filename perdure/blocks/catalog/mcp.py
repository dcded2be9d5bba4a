"""Tools of Model Context Protocol servers."""

import asyncio
import importlib
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args

import httpx2
from pydantic import AfterValidator, BaseModel, Field

from perdure.blocks.block import NOT_FOR_MODELS, Block, BlockInput, BlockOutput, Effect, Outputs
from perdure.blocks.catalog.http import web_url
from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError
from perdure.blocks.providers import Kind, Provider
from perdure.graph.explain import mistake

if TYPE_CHECKING:
    from perdure.blocks.tools.mcp_client import Server

any_server = Provider("mcp", needs=frozenset(["base_url"]), kinds=(*get_args(Kind), "command"), only_if_named=True)


def _address(text: str) -> str:
    if httpx2.URL(web_url(text)).userinfo:
        raise mistake("This URL cannot hold a user or a password.", "Store them as a credential of the provider mcp.")
    return text


class ServerInput(BlockInput):
    url: Annotated[str, AfterValidator(_address)] | None = Field(
        default=None, description="The server's address. Leave it out if the node's `credential` names the server."
    )


class Tool(BaseModel):
    name: str
    description: str
    input_schema: dict[str, Any]
    read_only: bool = Field(description="What the server claims.")


class Tools(Block, id="mcp.tools", effect="repeatable", provider=any_server):
    """List the tools of an MCP server."""

    class Input(ServerInput):
        pass

    class Output(BlockOutput):
        tools: list[Tool]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "tools", await (await _server(args, ctx)).tools()


class Call(Block, id="mcp.call", effect="once", provider=any_server, sensitive=True):
    """Call a tool of an MCP server. An error that the tool reports fails the step.

    The call is sent at most once, unless `idempotent` is set, whatever the server says about its tool.
    """

    lists_with: ClassVar[str] = "mcp.tools"

    class Input(ServerInput):
        tool: str = Field(min_length=1)
        arguments: dict[str, Any] = {}
        idempotent: bool = Field(
            default=False,
            description="Allow retries. Set it only if a second call is harmless.",
            json_schema_extra={NOT_FOR_MODELS: True},
        )

    class Output(BlockOutput):
        text: str
        data: Any = Field(description="The structured content, or null if there is none.")
        files: list[File] = Field(description="Images, audio and other binary content.")

    def effect_of(self, args: Input) -> Effect:
        return "repeatable" if args.idempotent else "once"

    async def run(self, args: Input, ctx: Context) -> Outputs:
        answer = await (await _server(args, ctx)).call(args.tool, args.arguments)
        yield "text", answer.text
        yield "data", answer.data
        yield "files", [await ctx.write(name, content) for name, content in answer.files]


async def _server(args: ServerInput, ctx: Context) -> "Server":
    credential = ctx.credential
    if credential is None and args.url is None:
        message = 'No server is named. Give the input "url", or the node a credential of the provider mcp.'
        raise BlockError(message, code="invalid-input")
    if credential and args.url not in (None, credential.base_url):
        message = f'The credential "{credential.name}" names a server of its own. Remove the input "url".'
        raise BlockError(message, code="credential-host")
    _ = ctx.http  # From here on, `Attempt.may_have_acted` goes by what was sent.
    await asyncio.to_thread(importlib.import_module, "perdure.blocks.tools.mcp_client")
    from perdure.blocks.tools.mcp_client import Server

    return Server(ctx, credential.base_url if credential else args.url)
