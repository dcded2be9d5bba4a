"""Users' own code. It never runs in the worker's process, and it is never a template."""

import asyncio
import importlib
from typing import Any, Literal

from pydantic import Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs
from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError
from perdure.blocks.tools import sandbox
from perdure.blocks.tools.programs import MAX_CODE, Program

_RESULT = "The value of the last line or, if that has none, of the variable `result`."


class CodeInput(BlockInput):
    code: str = Field(max_length=MAX_CODE, json_schema_extra={"format": "code"})
    values: dict[str, Any] = Field(default={}, description="Each is a variable of the code.")


class Python(Block, id="code.python", effect="repeatable"):
    """Run Python in a small interpreter without files, network or packages.

    It has json, re, math, datetime, random, collections, itertools, csv, statistics, decimal, hashlib and a few more.
    """

    class Input(CodeInput):
        max_seconds: float = Field(default=5, gt=0, le=60, description="Of computing, and as many of sleep.")
        max_memory_mb: int = Field(default=128, ge=8, le=512)

    class Output(BlockOutput):
        result: Any = Field(description=_RESULT)
        printed: str

    async def run(self, args: Input, ctx: Context) -> Outputs:
        await asyncio.to_thread(importlib.import_module, "perdure.blocks.tools.monty")
        from perdure.blocks.tools import monty

        ending = await monty.run(Program(args.code, args.values, args.max_seconds, args.max_memory_mb))
        yield "result", ending.result
        yield "printed", ending.printed


class Sandbox(Block, id="code.sandbox", effect="repeatable"):
    """Run full Python or a shell script in a sandbox without a network, if an operator has switched that on.

    `files` are in the working folder. What the code writes to the folder `out` comes back.
    """

    class Input(CodeInput):
        language: Literal["python", "shell"] = "python"
        files: list[File] = Field(default=[], max_length=sandbox.MAX_FILES)
        max_seconds: float = Field(default=30, gt=0, le=3600, description="The node's `timeout` holds as well.")
        max_memory_mb: int = Field(default=512, ge=32, le=2048, description="For all of its processes together.")

    class Output(BlockOutput):
        result: Any = Field(description=f"{_RESULT} Null for a shell script.")
        printed: str = Field(description="Standard output and standard error.")
        files: list[File]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx._world.sandbox:
            raise BlockError(
                "The sandbox is switched off. An operator switches it on by installing bubblewrap and running "
                "`PERDURE_SANDBOX=1 perdure up`, or by giving the workers that variable. code.python needs neither.",
                code="sandbox-off",
            )
        program = Program(args.code, args.values, args.max_seconds, args.max_memory_mb)
        async with sandbox.slots():  # Files take memory too.
            ending = await sandbox.run(program, args.language, await sandbox.gathered(args.files, ctx))
            files = [await ctx.write(name, content) for name, content in ending.files.items()]
        yield "result", ending.result
        yield "printed", ending.printed
        yield "files", files
