"""Blocks for the workspace's files."""

import asyncio
import base64
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs
from perdure.blocks.catalog.tables import _decoded, _known_encoding
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.storage import File, FilePath, PathPrefix, WorkspaceFile
from perdure.graph.explain import mistake
from perdure.graph.reading import unicode_encoding

_BINARY_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_PATH = "A path in the workspace, such as `reports/march.csv`."


class ListFiles(Block, id="files.list", effect="repeatable"):
    """List the workspace's files, in the order of their paths."""

    class Input(BlockInput):
        prefix: PathPrefix = Field(default="", description="Only paths that begin so, such as `reports/`.")
        after: PathPrefix = Field(default="", description="The `next` of the page before.")
        limit: int = Field(default=100, ge=1, le=1000)

    class Output(BlockOutput):
        files: list[WorkspaceFile] = Field(description="Each can be wired to a file input.")
        next: Branch[str] = Field(description="Given if there are more.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        found = await ctx._files.listing(args.prefix, args.after, args.limit + 1)
        yield "files", found[: args.limit]
        if len(found) > args.limit:
            yield "next", found[args.limit - 1].path


class ReadFile(Block, id="files.read", effect="repeatable"):
    """Read a file. Text comes a piece at a time: while `next` is given, there is more from that offset."""

    class Input(BlockInput):
        path: FilePath | None = Field(default=None, description=_PATH)
        file: File | None = Field(default=None, description="A file by reference, in place of `path`.")
        offset: int = Field(default=0, ge=0, description="Characters to skip.")
        limit: int = Field(default=20_000, ge=0, le=10_000_000, description="Most characters; 0 for `file` alone.")
        encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
            default=None, description="If unset: Unicode, or else Windows-1252."
        )

        @model_validator(mode="after")
        def _one_source(self) -> Self:
            if (self.path is None) == (self.file is None):
                raise mistake('files.read needs exactly one of "path" and "file".', "Give a path, or wire a file.")
            return self

    class Output(BlockOutput):
        file: File
        text: Branch[str] = Field(description="Not given for a file that is not text.")
        length: Branch[int] = Field(description="The characters in the whole text.")
        next: Branch[int] = Field(description="The offset of the rest, if there is any.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if (file := args.file or await ctx._files.find(args.path or "")) is None:
            raise BlockError(f'There is no file "{args.path}". files.list gives the paths.', code="missing-file")
        yield "file", File(file=file.file, name=file.name, size=file.size)
        if not args.limit:
            return
        try:
            text = await asyncio.to_thread(_text, await ctx.read(file), args.encoding)
        except ValueError as error:
            raise BlockError(f"{file.name}: {error}.", code="encoding") from None
        if text is not None:
            yield "text", text[args.offset : (end := args.offset + args.limit)]
            yield "length", len(text)
            if end < len(text):
                yield "next", end


def _text(content: bytes, encoding: str | None) -> str | None:
    if content.startswith(_BINARY_MARKS):
        return None
    # Text may have a stray NUL or two. Of compressed bytes, one in ten is a control character.
    controls = len(re.findall(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]", head := content[:8000]))
    if not encoding and unicode_encoding(content).startswith("utf-8") and controls > max(2, len(head) / 20):
        return None
    return _decoded(content, encoding).removeprefix("\ufeff")


class WriteFile(Block, id="files.write", effect="repeatable", sensitive=True):
    """Store text, bytes or a file under a path in the workspace."""

    class Input(BlockInput):
        path: FilePath = Field(description=_PATH)
        text: str | None = Field(default=None, description="Stored as UTF-8.")
        base64: str | None = Field(default=None, description="Bytes, in place of `text`.")
        file: File | None = Field(default=None, description="A file by reference, in place of `text`.")
        overwrite: bool = Field(default=True, description="If false, the step fails where the path is taken.")

        @model_validator(mode="after")
        def _one_source(self) -> Self:
            if [self.text, self.base64, self.file].count(None) != 2:
                raise mistake('files.write needs exactly one of "text", "base64" and "file".', "Give the content once.")
            return self

    class Output(BlockOutput):
        file: File
        path: str

    async def run(self, args: Input, ctx: Context) -> Outputs:
        content = await ctx.read(args.file) if args.file else await asyncio.to_thread(_bytes, args)
        yield "file", await ctx._files.put(ctx.idempotency_key, args.path, content, args.overwrite)
        yield "path", args.path


def _bytes(args: WriteFile.Input) -> bytes:
    if args.text is not None:
        return args.text.encode()
    try:
        return base64.b64decode(re.sub(r"^data:[^,]*;base64,|\s+", "", args.base64 or ""), validate=True)
    except ValueError:
        raise BlockError('The input "base64" is not base64. Give plain text as "text".', code="invalid-input") from None


class DeleteFile(Block, id="files.delete", effect="repeatable", sensitive=True):
    """Delete a file of the workspace. Unfinished runs that already have its reference can still read it."""

    class Input(BlockInput):
        path: FilePath = Field(description=_PATH)

    class Output(BlockOutput):
        deleted: bool = Field(description="False if there was no such file.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "deleted", await ctx._files.delete(ctx.idempotency_key, args.path)
