"""What a test tells the server to say, and what the server tells it of each request."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from perdure.graph.values import Json
from perdure.llm.exchange import Message, Tool


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: Sequence[tuple[str, Mapping[str, Json] | str]] = ()
    """Each is a tool's name, and its arguments: an object, or raw text that need not be JSON."""
    thinking: str = ""
    tokens: tuple[int, int] | None = None
    """In and out. By default, one for every four bytes."""
    ending: Literal["done", "cut-off", "refused", "broken"] = "done"
    """A broken answer loses its connection before its end."""
    cached: tuple[int, int] = (0, 0)
    """How many of the tokens in were read from the cache, and written to it."""
    error: "Failure | None" = None
    """Sent inside the stream, in place of its end."""
    pause: float = 0
    """Seconds between the events of a stream."""


@dataclass(frozen=True)
class Failure:
    status: int = 500
    message: str = "The request failed."
    code: str | None = None
    """OpenAI's code for it, such as `insufficient_quota`."""
    headers: Mapping[str, str] = field(default_factory=dict)


class Refusal(Exception):
    """A provider would not take the request."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        self.failure = Failure(status, message, code)


@dataclass
class Received:
    protocol: str
    """chat, responses, messages, embeddings or images."""
    headers: dict[str, str]
    raw: bytes = field(repr=False)
    body: Json = field(repr=False)
    system: str = ""
    messages: list[Message] = field(default_factory=list)
    """The `native` of each lists the thinking that was sent back with it, if any."""
    tools: list[Tool] = field(default_factory=list)
    schema: Json = None
    refusal: str | None = None
    """Why the server refused it. The script is then not consulted."""
    abandoned: bool = False
    """The client hung up before the reply was out."""

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @cached_property
    def tokens(self) -> int:
        """One for every four bytes of its text, and 1,000 for an image."""
        size = len(self.system) + len(json.dumps([vars(tool) for tool in self.tools]) if self.tools else "")
        for message in self.messages:
            size += len(message.text) if message.text.isascii() else len(message.text.encode())
            size += 4000 * len(message.images)
            for call in message.calls:
                size += len(call.arguments)
        return size // 4 + 1


Scripted: TypeAlias = str | Answer | Failure | Callable[[Received], str | Answer | Failure]
