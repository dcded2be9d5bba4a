"""What the protocols share in reading a reply, whole or streamed."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeAlias

from perdure.graph.values import Json, flaw
from perdure.llm.exchange import Message, Reply, Request, ToolCall

Listener: TypeAlias = Callable[[str, str], None]
"""Is given each piece of a reply, and its kind: "text" or "thinking"."""


class Reader(ABC):
    """Its methods raise whatever they meet in a reply of the wrong shape. The caller words that."""

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request, self._listener = request, listener
        self.begun = False
        self.whole = False
        """The model has said that its reply is at an end."""
        self.over = False
        """Nothing more will come, not even the usage."""

    @abstractmethod
    def take_event(self, event: Json) -> None: ...

    @abstractmethod
    def take_body(self, body: Json) -> None: ...

    @abstractmethod
    def reply(self) -> Reply: ...

    def take_done(self) -> None:
        """The stream has said [DONE]."""
        self.over = True

    def show(self, text: str | None, kind: str = "text") -> None:
        if text:
            self.begun = True
            self._listener(clean(text), kind)

    def message(self, text: str, calls: Iterable[tuple[Json, Json, Json]], protocol: str, **native: Json) -> Message:
        """`calls` are ids, names and arguments as they came."""
        made: dict[str, ToolCall] = {}
        for id, name, arguments in calls:
            id = clean(id) if id and isinstance(id, str) else ""
            if not id or id in made:
                id = f"call_{secrets.token_hex(12)}"
            raw = arguments if isinstance(arguments, str | None) else json.dumps(arguments, ensure_ascii=False)
            made[id] = ToolCall(id, clean(name or ""), clean(raw or "").strip() or "{}")
        usable = any(native.values()) and not flaw(native)
        kept = {"model": self.request.model, "protocol": protocol, **native} if usable else None
        return Message("assistant", clean(text), calls=tuple(made.values()), native=kept)


def clean(text: str) -> str:
    """Valid Unicode. The halves of a character that a stream split are joined."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
