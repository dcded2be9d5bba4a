"""Runs Python in Monty's own processes, each time in a new session.

The pool lives as long as the worker. Its processes exit when their pipes close, and a cancel kills one that is busy.
"""

import asyncio
import io
import json
import sys
import tokenize
from contextlib import suppress
from functools import partial

import pydantic_monty as monty

from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.tools.programs import MAX_PRINTED_BYTES, MAX_RESULT_BYTES, Ending, Program, not_json
from perdure.graph.values import Json, flaw

MAX_PROCESSES = 4
_STUCK_SECONDS = 280
_ELSEWHERE = "code.python has a part of Python, and no files, network or packages. For all of it, use code.sandbox."
# Encoded in there, within the limits. Handed over as it is, a large value would hold the worker's loop, and one that
# Python has no counterpart for would silently become text.
_ENCODE = f"""
import json as _json
if _value is None:
    try:
        _value = result
    except NameError:
        pass
_json.dumps(_value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))[:{MAX_RESULT_BYTES + 1}]
"""
_BETWEEN = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)

_pools: list[monty.AsyncMonty] = []


async def run(program: Program) -> Ending:
    printed = _Printed()
    limits: monty.ResourceLimits = {
        "max_feed_duration_secs": program.seconds,
        "max_total_sleep_secs": program.seconds,
        "max_memory": program.memory_mb << 20,
    }
    try:
        async with (await _pool()).checkout(limits=limits, os_policy={"sleep_system_max": float("inf")}) as session:
            text = await _evaluate(session, program, printed)
    except monty.MontyCrashedError as error:
        if error.timed_out:
            raise program.over("time") from None
        raise TryAgain(f"The interpreter's process died: {error}.", code="interpreter-died") from None
    except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
        raise program.over("printed") if printed.full else _failure(program, error, printed.text) from None
    except monty.MontyError as error:
        raise program.failed(str(error), None, printed.text) from None
    if printed.full:
        raise program.over("printed")
    return Ending(await asyncio.to_thread(_decoded, program, text), printed.text)


async def _evaluate(session: monty.AsyncMontySession, program: Program, printed: "_Printed") -> str:
    feed = partial(session.feed_run, inputs=program.variables | {"_value": None}, print_callback=printed.add)
    try:
        value = await feed(await asyncio.to_thread(_keeping_last_value, program.code))
    except monty.MontySyntaxError:  # The last line is no expression, or the code has a mistake. Nothing has run.
        value = await feed(program.code)
    try:
        inputs = None if value is None else {"_value": value}
        return str(await session.feed_run(_ENCODE, inputs=inputs, print_callback=printed.add))
    except monty.MontyRuntimeError as error:
        if isinstance(cause := error.exception(), MemoryError | TimeoutError):
            raise program.over("memory" if isinstance(cause, MemoryError) else "time") from None
        raise not_json(error.display("msg")) from None


def _keeping_last_value(code: str) -> str:
    """The code with its last line assigned to `_value`. It is only tokenised: CPython's parser can crash a process."""
    lines, start, fresh = io.StringIO(code, newline=None).readlines(), None, True
    with suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(partial(next, iter(lines), "")):
            if token.type not in _BETWEEN:
                start, fresh = token.start if fresh else start, token.type == tokenize.NEWLINE
        if start and start[1] == 0:
            return "".join([*lines[: start[0] - 1], "_value = (", *lines[start[0] - 1 :], "\n)"])
    return code


async def _pool() -> monty.AsyncMonty:
    if not _pools:
        pool = monty.AsyncMonty(
            min_processes=0,
            max_processes=MAX_PROCESSES,
            request_timeout=_STUCK_SECONDS,
            # So that a busy machine does not fail code that is within its limit.
            execution_clock="cpu" if sys.platform == "linux" else "wall",
        )
        _pools.append(await pool.__aenter__())
    return _pools[0]


class _Printed:
    def __init__(self) -> None:
        self._parts: list[str] = []
        self._size = 0

    @property
    def full(self) -> bool:
        return self._size > MAX_PRINTED_BYTES

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, _stream: str, text: str) -> None:
        self._size += len(text.encode())
        if self.full:
            raise OSError("Too much was printed.")
        self._parts.append(text)


def _failure(program: Program, error: monty.MontySyntaxError | monty.MontyRuntimeError, printed: str) -> BlockError:
    reason = error.display("type-msg")
    lines = [frame.line for frame in error.traceback() if frame.filename.startswith("<python-input-")]
    kind, line = reason.partition(":")[0], lines[-1] if lines else None
    if kind == "TimeoutError" and "limit exceeded" in reason:
        return program.over("time", line)
    if kind == "MemoryError":
        return program.over("memory", line)
    lacking = kind in ("ModuleNotFoundError", "ImportError", "PermissionError") or any(
        words in reason.lower() for words in ("monty", "in this environment", "attributeerror: module")
    )
    return program.failed(reason, line, printed, _ELSEWHERE if lacking else "")


def _decoded(program: Program, text: str) -> Json:
    if len(text) > MAX_RESULT_BYTES:
        raise program.over("result")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise not_json(str(error)) from None
    if reason := flaw(value):
        raise not_json(f"it {reason}")
    return value
