"""An agent's transcript: append-only, and written in the transactions of its turns.

| Kind | Content |
| setup | `system`, and the `tools` as the model is told of them. It is the first entry. |
| history, objective, person, note | `text` that the model is given; from an earlier conversation, with a `role`. |
| reply | The model's `text`, its `calls`, and what is `native` to its provider. |
| result | The `text` for one `call`, and whether it `failed`. |
| end | Nothing. The agent takes no more messages. |
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias
from uuid import UUID

from perdure.graph.values import Json, digest
from perdure.llm.exchange import Message, ToolCall
from perdure.store.database import Driver, as_json, driver_of
from perdure.store.journal import Journal

Kind: TypeAlias = Literal["setup", "history", "objective", "person", "note", "reply", "result", "end"]

ALWAYS_SHOWN = ("setup", "objective", "person")
STUB_CHARS = 200

_CACHE_BYTES = 50_000_000
_APPEND = """
INSERT INTO transcripts (run_id, step, workspace_id, at, position, turn, kind, content, follows)
SELECT $1, $2, $3, clock_timestamp(), position, turn, kind, content::json, follows
FROM unnest($4::int[], $5::int[], $6::text[], $7::text[], $8::text[]) AS new (position, turn, kind, content, follows)
ON CONFLICT DO NOTHING RETURNING position
"""
_READ = """
SELECT position, turn, kind, content, follows FROM transcripts
WHERE run_id = $1 AND step = $2 AND position >= $3 AND position < $4 AND (position >= $5 OR kind = ANY($6))
ORDER BY position
"""


@dataclass(frozen=True)
class Entry:
    position: int
    turn: int
    kind: Kind
    content: dict[str, Json]
    follows: str

    @cached_property
    def chain(self) -> str:
        """Stands for the transcript up to and with this entry, in any run."""
        return digest([self.follows, self.kind, {k: v for k, v in self.content.items() if k != "event"}])[:32]

    @cached_property
    def message(self) -> Message | None:
        content = self.content
        match self.kind:
            case "setup" | "end":
                return None
            case "reply":
                calls = tuple(ToolCall(call["id"], call["name"], call["arguments"]) for call in content["calls"])
                said = calls or content["text"].strip()  # Providers refuse an empty message.
                return Message("assistant", content["text"], calls=calls, native=content["native"]) if said else None
            case "result":
                return Message("tool", content["text"], call_id=content["call"], failed=content["failed"])
        return Message(content.get("role", "user"), content["text"])

    @cached_property
    def size(self) -> int:
        return self.message.size if self.message else 0

    @cached_property
    def stub(self) -> Message | None:
        return self.shortened(STUB_CHARS)

    def shortened(self, chars: int) -> Message | None:
        if self.kind != "result" or len(self.content["text"]) <= chars + 50:
            return self.message
        return Message(
            "tool", cut(self.content["text"], chars), call_id=self.content["call"], failed=self.content["failed"]
        )


def cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}\n[{len(text) - chars:,} more characters are left out.]"


def following(last: Entry | None, turn: int, kind: Kind, content: dict[str, Json]) -> Entry:
    return Entry(last.position + 1 if last else 0, turn, kind, content, last.chain if last else "")


async def append(journal: Journal, step: str, entries: list[Entry]) -> bool:
    """Safe to repeat. False if another attempt has written something else at these positions."""
    if not entries:
        return True
    driver, run = await driver_of(journal.session), journal.run
    rows = [(entry.position, entry.turn, entry.kind, as_json(entry.content), entry.follows) for entry in entries]
    if len(await driver.fetch(_APPEND, run.id, step, run.workspace_id, *zip(*rows, strict=True))) == len(entries):
        return True
    return [entry.chain for entry in await read(driver, run.id, step, entries[-1].position)] == [entries[-1].chain]


async def read(driver: Driver, run: UUID, step: str, start: int, dropped: int = 0, end: int = 2**31 - 1) -> list[Entry]:
    """The entries from `start` up to `end`, without those before `dropped` that a window leaves out."""
    return [Entry(*row) for row in await driver.fetch(_READ, run, step, start, end, dropped, ALWAYS_SHOWN)]


class Recent:
    """The committed entries that this process read last, so that a turn reads only what is new."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[UUID, str], tuple[list[Entry], int]] = OrderedDict()
        self._size = 0

    def get(self, run: UUID, step: str) -> list[Entry]:
        return self._kept.get((run, step), ([], 0))[0]

    def put(self, run: UUID, step: str, entries: list[Entry]) -> None:
        size = 500 * len(entries) + sum(entry.size for entry in entries)
        self._size += size - self._kept.pop((run, step), ([], 0))[1]
        self._kept[run, step] = (entries, size)
        while self._size > _CACHE_BYTES:
            self._size -= self._kept.popitem(last=False)[1][1]
