"""What the platform keeps for blocks, as they see it. A change made under a `key` is made once."""

import re
import unicodedata
from typing import Annotated, Protocol

from pydantic import AfterValidator, BaseModel, ConfigDict

from perdure.graph.explain import mistake
from perdure.graph.values import shown

MAX_PATH = 500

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
    async def put(self, key: str, path: str, content: bytes, overwrite: bool) -> File: ...
    async def delete(self, key: str, path: str) -> bool: ...
