"""Runs users' templates and schemas in helper processes, so that none can hold the worker's loop or its memory."""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress

from pydantic_core import to_json

from perdure.blocks import confined_main
from perdure.blocks.failures import BlockError
from perdure.graph.values import Json

MAX_HELPERS = 4
MAX_REPLY_BYTES = 200_000_000
_BULKY = 1_000_000


class Confined:
    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(MAX_HELPERS)

    async def render(self, pin: str, source: str, values: dict[str, Json]) -> str:
        if "{" not in source:
            return source
        worked, text = await self._ask(["render", source, values])
        if not worked:
            raise BlockError(f'The template in "{pin}" cannot be filled in: {text}.', code="template-error")
        return str(text)

    async def misfit(self, schema: Json, value: Json) -> str | None:
        """Why a value does not match a JSON Schema, or None if it does."""
        worked, reason = await self._ask(["misfit", schema, value])
        if not worked:
            raise BlockError(f'The input "schema" cannot be applied: {reason}.', code="invalid-input")
        return None if reason is None else str(reason)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, request: list[Json]) -> tuple[bool, Json]:
        async with self._slots:
            for _ in range(3):
                helper = self._idle.pop() if self._idle else await _start()
                try:
                    reply = await _exchange(helper, to_json(request))
                except (OSError, RuntimeError, EOFError, ValueError):
                    if await _end(helper) == -signal.SIGPROF:
                        return False, f"it takes more than {confined_main.MAX_SECONDS} seconds"
                    continue  # Killed from outside, which is no fault of the request.
                except BaseException:
                    await _end(helper)
                    raise
                if len(reply) > _BULKY:  # It would keep the memory.
                    await _end(helper)
                else:
                    self._idle.append(helper)
                worked, result = json.loads(reply)
                return worked, result
        return False, "its process keeps dying"


async def _start() -> Process:
    script = confined_main.__file__
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-B",
        script,
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        env={"PYTHONPATH": ":".join(filter(None, sys.path))},
    )


async def _exchange(helper: Process, request: bytes) -> bytes:
    assert helper.stdin is not None
    assert helper.stdout is not None
    helper.stdin.write(request + b"\n")
    if (size := int(await helper.stdout.readline())) > MAX_REPLY_BYTES:
        raise BlockError(f"The template gives more than {MAX_REPLY_BYTES // 10**6} MB of text.", code="too-large")
    return await helper.stdout.readexactly(size)


async def _end(helper: Process) -> int:
    if helper.stdout and not helper.stdout.at_eof():
        with suppress(ProcessLookupError):
            helper.kill()
    await helper.communicate()
    return await helper.wait()
