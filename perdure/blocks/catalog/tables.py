"""Blocks that read tables."""

import asyncio
import codecs
import csv
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from perdure.blocks import cells
from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs
from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError
from perdure.graph.explain import listed, mistake
from perdure.graph.reading import unicode_encoding
from perdure.graph.values import Json, shown

MAX_ROWS = 1_000_000
_HEAD_ROWS = 50

_Row = tuple[int, list[str]]
_Kind = Literal["string", "number", "integer", "boolean", "date", "string?", "number?", "integer?", "boolean?", "date?"]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise mistake(f"{shown(name)} is not a text encoding.", "Use a name such as utf-8 or cp1251.") from None
    return name


class ReadCsv(Block, id="csv.read", effect="pure", category="data"):
    """Read a CSV file or text into a list of objects.

    The separator and encoding are detected, and empty rows and lines above the header are passed over. A cell
    that is ambiguous, or not of its column's type, fails the step with its line.
    """

    class Input(BlockInput):
        file: File | None = None
        text: str | None = Field(default=None, description="The table as text, in place of `file`.")
        columns: dict[str, _Kind] = Field(
            default={},
            description="The columns to read, in any letter case, with their types; `?` allows an empty cell, which "
            "gives null. Dates come as `2026-01-31`. If unset, every column is read as text.",
        )
        delimiter: Literal[",", ";", "\t", "|"] | None = None
        decimal: Literal[".", ","] | None = Field(default=None, description="For numbers such as `1,234`.")
        date_order: Literal["dmy", "mdy"] | None = Field(default=None, description="For dates such as `01/02/2026`.")
        encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
            default=None, description="If unset: Unicode, or else Windows-1252."
        )

        @model_validator(mode="after")
        def _one_source(self) -> Self:
            if (self.file is None) == (self.text is None):
                raise mistake('csv.read needs exactly one of "file" and "text".', "Wire a file input to file.")
            return self

    class Output(BlockOutput):
        rows: list[dict[str, Any]]
        columns: list[str]

    async def run(self, args: Input, ctx: Context) -> Outputs:
        try:
            text = _decoded(await ctx.read(args.file), args.encoding) if args.file else args.text or ""
            rows, columns = await asyncio.to_thread(_table, text.removeprefix("\ufeff"), args)
        except ValueError as error:
            raise BlockError(f"{args.file.name if args.file else 'The table'}: {error}.", code="invalid-csv") from None
        yield "rows", rows
        yield "columns", columns


def _decoded(content: bytes, encoding: str | None) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("this is a spreadsheet or an archive. Save it as CSV")
    try:
        return content.decode(encoding or unicode_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    # Other alphabets read as Windows-1252 give runs of accented letters, which no Western word has.
    runs = (len(list(run)) for plain, run in itertools.groupby(text[:200_000], str.isascii) if not plain)
    if encoding or "\ufffd" in text or any(length > 3 for length in runs):
        raise ValueError(f"the text is not in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Set encoding to match it")
    return text


def _table(text: str, args: ReadCsv.Input) -> tuple[list[dict[str, Json]], list[str]]:
    candidates: str = args.delimiter or ",;\t|"
    delimiter = max(candidates, key=lambda candidate: _fit(text, candidate, args))
    rows = list(itertools.islice(_rows(text, delimiter), MAX_ROWS + 2))
    if not rows:
        raise ValueError("it is empty")
    if len(rows) > MAX_ROWS + 1:
        raise ValueError(f"it has more than {MAX_ROWS:,} rows")
    start = _header(rows[:_HEAD_ROWS], args)[0]
    (header_line, header), body = rows[start], rows[start + 1 :]
    places = _places(header_line, header, args)
    for line, row in body:
        if len(row) > len(header):
            raise ValueError(
                f"line {line} has {len(row)} cells, but the header has {len(header)}. Quote any {delimiter!r}"
            )
        row += [""] * (len(header) - len(row))
    table: list[dict[str, Json]] = [{} for _ in body]
    for name, place in places.items():
        kind = args.columns.get(name, "string")
        column = [row[place] for _, row in body]
        read = cells.reader(kind.rstrip("?"), column, decimal=args.decimal, date_order=args.date_order)
        for (line, _), cell, record in zip(body, column, table, strict=True):
            if not cell and kind != "string" and not kind.endswith("?"):
                raise ValueError(f'line {line} has no {name}. Fill it in, remove the row, or use the type "{kind}?"')
            try:
                record[name] = read(cell) if cell or kind == "string" else None
            except cells.CellError as error:
                raise ValueError(f"line {line}, column {name}: {shown(cell)} {error}") from None
    return table, list(places)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Rows that hold something, each with its line and without empty cells at its end."""
    # The mark tells a quote that is never closed, which would swallow the rows after it without a word.
    reader = csv.reader(
        itertools.chain(io.StringIO(text, newline=""), ["\uffff"]), delimiter=delimiter, skipinitialspace=True
    )
    line = 1
    try:
        for raw in reader:
            if raw == ["\uffff"]:
                return
            if raw and raw[-1].endswith("\uffff"):
                raise ValueError(f"a quote that opens on line {line} is never closed")
            row = [unicodedata.normalize("NFC", cell.strip()) for cell in raw]
            while row and not row[-1]:
                row.pop()
            if row and not (row[0].startswith("```") and len(row) == 1) and not (line == 1 and row[0][:4] == "sep="):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} cannot be read ({error}). Look for a quote that is not closed") from None


def _fit(text: str, delimiter: str, args: ReadCsv.Input) -> tuple[int, ...]:
    head: list[_Row] = []
    with suppress(ValueError):
        head.extend(itertools.islice(_rows(text, delimiter), _HEAD_ROWS))
    if not head:
        return ()
    start, named = _header(head, args)
    width = len(head[start][1])
    return named, width > 1, -sum(len(row) > width for _, row in head[start:]), -start, width


def _header(head: list[_Row], args: ReadCsv.Input) -> tuple[int, int]:
    """Which row is the header, and how many of the wanted columns it names."""
    if args.columns:
        named = [len(set(map(_key, args.columns)) & set(map(_key, row))) for _, row in head]
        return named.index(max(named)), max(named)
    widths = Counter(len(row) for _, row in head if len(row) > 1)
    usual = widths.most_common(1)[0][0] if widths else 1
    return next((index for index, (_, row) in enumerate(head) if len(row) >= usual and all(row[1:])), 0), 0


def _places(line: int, header: list[str], args: ReadCsv.Input) -> dict[str, int]:
    if not args.columns:
        names = [name or f"column {index + 1}" for index, name in enumerate(header)]
        wanted = {name: name for name in names}
    else:
        names, wanted = list(map(_key, header)), {name: _key(name) for name in args.columns}
    if missing := [name for name, key in wanted.items() if key not in names]:
        raise ValueError(f"there is no column {listed(missing, 'or')}. Line {line} has {listed(map(shown, header))}")
    counts, places = Counter(names), {name: index for index, name in enumerate(names)}
    if twice := [name for name, key in wanted.items() if counts[key] > 1]:
        raise ValueError(f"line {line} has the column {listed(twice)} twice. Rename one")
    return {name: places[key] for name, key in wanted.items()}


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
