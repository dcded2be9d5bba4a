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
from typing import Any, Literal, TypeAlias, cast
from uuid import UUID

from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select

from perdure.graph.values import Json, digest
from perdure.llm.exchange import Message, ToolCall
from perdure.store.database import Session
from perdure.store.journal import Journal
from perdure.store.tables import Utterance, now

Kind: TypeAlias = Literal["setup", "history", "objective", "person", "note", "reply", "result", "end"]

ALWAYS_SHOWN = ("setup", "objective", "person")
STUB_CHARS = 200

_CACHE_BYTES = 50_000_000
_APPEND = insert(Utterance).on_conflict_do_nothing().returning(col(Utterance.position))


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
    shared = {"run_id": journal.run.id, "workspace_id": journal.run.workspace_id, "step": step, "at": now()}
    rows = [shared | {name: getattr(entry, name) for name in Entry.__dataclass_fields__} for entry in entries]
    if not rows or len((await (await journal.session.connection()).execute(_APPEND, rows)).all()) == len(rows):
        return True
    stored = await read(journal.session, journal.run.id, step, entries[-1].position)
    return [entry.chain for entry in stored] == [entries[-1].chain]


async def read(session: Session, run: UUID, step: str, start: int = 0, dropped: int = 0, *only: Any) -> list[Entry]:
    """The entries from `start` on, without those that are no longer shown from `dropped` on."""
    columns = [getattr(Utterance, name) for name in Entry.__dataclass_fields__]
    query = select(*columns).where(Utterance.run_id == run, Utterance.step == step, Utterance.position >= start, *only)
    if dropped > start:
        query = query.where((col(Utterance.position) >= dropped) | col(Utterance.kind).in_(ALWAYS_SHOWN))
    return [Entry(*row) for row in await session.exec(cast(Any, query).order_by(Utterance.position))]


class Recent:
    """The committed entries that this process read last, so that a turn reads only what is new."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[UUID, str], tuple[list[Entry], int]] = OrderedDict()
        self._size = 0

    def get(self, run: UUID, step: str) -> list[Entry]:
        return self._kept.get((run, step), ([], 0))[0]

    def put(self, run: UUID, step: str, entries: list[Entry]) -> None:
        size = sum(500 + (entry.message.size if entry.message else 0) for entry in entries)
        self._size += size - self._kept.pop((run, step), ([], 0))[1]
        self._kept[run, step] = (entries, size)
        while self._size > _CACHE_BYTES:
            self._size -= self._kept.popitem(last=False)[1][1]
