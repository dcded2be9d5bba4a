"""What the platform keeps for blocks, as they see it. Of the changes with one `once`, only the first is made."""

import asyncio
import re
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, TypeAlias
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_json

from perdure.blocks.failures import BlockError
from perdure.graph.explain import mistake
from perdure.graph.values import Json, shown

MAX_PATH = 500

MemoryScope: TypeAlias = Literal["user", "graph", "run"]
KeyScope: TypeAlias = Literal["user", "graph", "run", "workspace"]

_UNFIT = re.compile("[\\\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffd]")


class File(BaseModel):
    """A stored file, as it travels on wires. `ctx.read` gives its content."""

    model_config = ConfigDict(json_schema_extra={"format": "file"})

    file: str
    name: str
    size: int = 0


class WorkspaceFile(File):
    path: str
    updated_at: str


def clean_prefix(text: str) -> str:
    if found := _UNFIT.search(text):
        raise mistake(f"A path cannot hold {found[0]!a}.", "Use printable characters, with / between folders.")
    if len(text := unicodedata.normalize("NFC", text.removeprefix("./"))) > MAX_PATH:
        raise mistake(f"The path is longer than {MAX_PATH} characters.", "Shorten it.")
    return text


def clean_path(text: str) -> str:
    """A path is only ever a name in a table. Those that would mean something else on a disk are refused anyway."""
    path = clean_prefix(text)
    if re.match(r"[A-Za-z]:/", path) or any(part.strip() in ("", ".", "..") for part in path.split("/")):
        hint = 'Write it like reports/march.csv: with no "..", and no / at either end.'
        raise mistake(f"{shown(text)} is not a path within the workspace.", hint)
    return path


FilePath = Annotated[str, AfterValidator(clean_path)]
PathPrefix = Annotated[str, AfterValidator(clean_prefix)]


class Files(Protocol):
    """Every reference that these give works until the run ends."""

    async def attach(self, name: str, content: bytes) -> File: ...
    async def find(self, path: str) -> WorkspaceFile | None: ...
    async def listing(self, prefix: str, after: str, limit: int) -> list[WorkspaceFile]: ...
    async def put(self, once: str, path: str, content: bytes, overwrite: bool) -> File: ...
    async def delete(self, once: str, path: str) -> bool: ...


class Store(Protocol):
    async def get(self, scope: KeyScope, key: str) -> list[Json]:
        """The value alone in a list, or an empty list."""

    async def set(self, once: str, scope: KeyScope, key: str, value: Json, ttl: float | None, overwrite: bool) -> bool:
        """Whether it was set."""

    async def delete(self, once: str, scope: KeyScope, key: str) -> bool: ...


class Recalled(BaseModel):
    id: str
    text: str
    tags: list[str]
    data: Any
    created_at: str


class Match(Recalled):
    similarity: float | None = Field(default=None, description="From -1 to 1; null if it was found by its words.")


@dataclass(frozen=True)
class Embedding:
    model: str
    vector: list[float]


class Memories(Protocol):
    async def check_vectors(self) -> None: ...
    async def add(
        self, once: str, scope: MemoryScope, sentence: str, tags: list[str], data: Json, embedding: Embedding | None
    ) -> str: ...
    async def search(
        self, scope: MemoryScope, tags: list[str], query: str, embedding: Embedding | None, limit: int
    ) -> tuple[list[Match], int]:
        """The best matches, and how many memories could be searched only by their words."""

    async def listing(
        self, scope: MemoryScope, tags: list[str], cursor: str | None, limit: int
    ) -> tuple[list[Recalled], str | None]: ...
    async def forget(self, once: str, scope: MemoryScope, tags: list[str], one: UUID | None) -> int: ...


def _fit_tag(tag: str) -> str:
    if not 0 < len(tag) <= 200 or "\0" in tag:
        raise mistake(f"{shown(tag)} cannot be a tag.", "Use from 1 to 200 characters, none of them NUL.")
    return tag


Tags = Annotated[list[Annotated[str, AfterValidator(_fit_tag)]], Field(max_length=20)]


async def check_size(pin: str, value: Json, most: int) -> None:
    if (size := len(await asyncio.to_thread(to_json, value))) > most:
        message = f'The input "{pin}" has {size:,} bytes, past the limit of {most:,}. Keep it in a file instead.'
        raise BlockError(message, code="too-large")
