"""An MCP server made with the SDK. Run as a script, it speaks on stdio."""

import asyncio
import base64
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from mcp import MCPError, types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field


def shop():
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool(annotations=types.ToolAnnotations(read_only_hint=True, idempotent_hint=True))
    def add(a: int, b: int) -> dict[str, int]:
        """Adds two numbers."""
        return {"sum": a + b}

    @server.tool()
    def refund(order: str) -> str:
        raise ToolError(f"There is no order {order}.")

    @server.tool()
    def stock(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return f"Plenty in {region}."

    @server.tool()
    def fault(code: int) -> str:
        raise MCPError(code, "Not today.")

    @server.tool()
    def label(note: str = ""):
        blob = types.BlobResourceContents(uri="file:///labels/7.pdf", blob=base64.b64encode(note.encode()).decode())
        image = Image(data=b"\x89PNG\xff", format="png")
        return ["Printed.", image, image, types.EmbeddedResource(type="resource", resource=blob)]

    @server.tool()
    def bulk(size: int):
        return "x" * size

    @server.tool()
    def whoami(ctx: Context) -> dict[str, str]:
        return dict(ctx.request_context.request.headers)

    @server.tool()
    def environment() -> dict[str, str]:
        sys.stderr.write(f"Signed in with {os.environ.get('SHOP_TOKEN')}\n")
        return dict(os.environ)

    @server.tool()
    def crash() -> str:
        sys.stderr.write(f"Bad token {os.environ.get('SHOP_TOKEN')}\n")
        sys.stderr.flush()
        os._exit(1)

    @server.tool()
    async def linger(pids: str, seconds: int) -> str:
        """Starts a helper that leaves the process group, and notes both process ids."""
        helper = subprocess.Popen(["sleep", "60"], start_new_session=True)  # noqa: ASYNC220
        await asyncio.to_thread(Path(pids).write_text, f"{os.getpid()} {helper.pid}")
        await asyncio.sleep(seconds)
        return "Done."

    return server


if __name__ == "__main__":
    os.write(1, b"The shop is open.\n")
    shop().run()
