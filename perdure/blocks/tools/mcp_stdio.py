"""The way to an MCP server that is a program on the worker. It runs for one attempt, under a keeper.

The SDK's own transport is not used: it reads lines of any length, and leaves processes behind if the server exits
first or the worker is killed.
"""

import asyncio
import json
import socket
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.client import Transport
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.secrets import Redactor
from perdure.blocks.tools import keeper
from perdure.blocks.tools.slots import Slots

SLOT_PATIENCE = 200
_KEPT_STDERR = 100_000
_slots = Slots(16)


class StdioLink:
    def __init__(self, ctx: Context, redact: Redactor, max_bytes: int) -> None:
        assert ctx.credential is not None
        self._credential, self._traffic, self._redact, self._max_bytes = ctx.credential, ctx._traffic, redact, max_bytes
        self._stderr = b""
        self.failure: BlockError | None = None

    def remark(self) -> str:
        """Cut only after it is redacted, as a part of a secret would not be recognised."""
        said = self._redact(self._stderr.decode(errors="replace")).strip()[-800:]
        return f" Its last words: {said}" if said else ""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Transport]:
        try:
            await asyncio.wait_for(_slots().acquire(), SLOT_PATIENCE)
        except TimeoutError:
            raise TryAgain(f"The worker is running {_slots.count} MCP servers already.", code="busy") from None
        try:
            async with self._running() as process:
                yield self._streams(process)
        finally:
            _slots().release()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Process]:
        lifeline, theirs = socket.socketpair()
        with lifeline:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-B", keeper.__file__, str(theirs.fileno())),
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=PIPE,
                    env={"PYTHONPATH": ":".join(filter(None, sys.path))},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    limit=self._max_bytes,
                )
            assert process.stdin is not None
            listening = asyncio.create_task(self._listen(process))
            try:
                order = [self._credential.command, get_default_environment() | dict(self._credential.env)]
                lifeline.setblocking(False)
                await asyncio.get_running_loop().sock_sendall(lifeline, json.dumps(order).encode() + b"\n")
                yield process
            finally:
                process.stdin.close()
                lifeline.close()
                ending = [listening, asyncio.create_task(_drained(process))]
                await asyncio.wait(ending, timeout=2 * keeper.GRACE_SECONDS + 2)
                for task in ending:
                    task.cancel()

    async def _listen(self, process: Process) -> None:
        assert process.stderr is not None
        while chunk := await process.stderr.read(_KEPT_STDERR):
            self._stderr = (self._stderr + chunk)[-_KEPT_STDERR:]

    @asynccontextmanager
    async def _streams(self, process: Process) -> AsyncIterator[Any]:
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()
        with deliver, incoming, outgoing, collect:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, process, deliver)
                tasks.start_soon(self._write, process, collect)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    async def _read(self, process: Process, deliver: ObjectSendStream[SessionMessage | Exception]) -> None:
        assert process.stdout is not None
        async with deliver:
            try:
                while line := await process.stdout.readline():
                    with suppress(ValueError, anyio.BrokenResourceError):  # Many servers print a banner there.
                        await deliver.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))
                    await asyncio.sleep(0)
            except ValueError:
                message = f"The MCP server's answer is larger than {self._max_bytes // 10**6} MB."
                self.failure = BlockError(message, code="too-large")

    async def _write(self, process: Process, collect: ObjectReceiveStream[SessionMessage]) -> None:
        assert process.stdin is not None
        async for item in collect:
            self._traffic.changes += getattr(item.message, "method", None) == "tools/call"
            with suppress(OSError, RuntimeError):  # It has ended, which the reader reports.
                process.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                await process.stdin.drain()


async def _drained(process: Process) -> None:
    assert process.stdout is not None
    while await process.stdout.read(1 << 16):
        pass
    await process.wait()
