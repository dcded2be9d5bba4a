"""A request to a model and its reply, the same for every provider."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from pydantic_core import from_json, to_json

from perdure.graph.values import Json

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Ending: TypeAlias = Literal["done", "cut-off", "refused", "context-too-long"]

IMAGE_TOKENS = 12_500
"""Providers scale an image down until it takes fewer."""

# What providers put around a request, a message, a call or its result, and a list of tools or a schema.
_REQUEST_TOKENS, _MESSAGE_TOKENS, _CALL_TOKENS, _PREAMBLE_TOKENS = 200, 8, 40, 800


def size_of(text: str) -> int:
    """In bytes. No tokeniser makes more tokens than that."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them, and so perhaps not JSON."""

    @cached_property
    def parsed(self) -> dict[str, Json] | None:
        """None unless the arguments are a JSON object."""
        try:
            value = from_json(self.arguments, allow_inf_nan=False)
        except (ValueError, TypeError):
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Json


@dataclass(frozen=True)
class Image:
    media_type: str
    data: bytes = field(repr=False)

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    images: Sequence[Image] = ()
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """Of a tool's message: the call that it answers."""
    failed: bool = False
    """Of a tool's message. Only Anthropic has a flag for it, so the text must say so too."""
    native: Json = None
    """The model's thinking, to be stored and handed back as it is. No other model is sent it."""

    @cached_property
    def size(self) -> int:
        """An upper bound on its tokens."""
        size = _MESSAGE_TOKENS + size_of(self.text) + IMAGE_TOKENS * len(self.images)
        for call in self.calls:
            size += _CALL_TOKENS + len(call.id) + size_of(call.name) + size_of(call.arguments)
        if self.call_id:
            size += _CALL_TOKENS + len(self.call_id)
        return size + len(to_json(self.native)) if self.native else size

    @cached_property
    def encodings(self) -> dict[str, bytes]:
        """As it was last sent, so that each turn of a long history encodes only what is new."""
        return {}


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    """All of them, those read from the cache and written to it included."""
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    image_tokens: int = 0
    """Those of the output that draw an image."""


@dataclass(frozen=True)
class Request:
    """An option that is None is not sent."""

    model: str
    messages: Sequence[Message]
    system: str = ""
    max_tokens: int = 4096
    schema: Json = None
    tools: Sequence[Tool] = ()
    temperature: float | None = None
    top_p: float | None = None
    stop: Sequence[str] | None = None
    reasoning: Effort | None = None
    cache: bool = False
    stream: bool = True
    api: Literal["chat", "responses"] | None = None

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]

    def system_with_schema(self) -> str:
        """For a server that cannot be relied on to enforce the schema."""
        return f"{self.system}\n\nReply with JSON alone, matching this schema: {json.dumps(self.schema)}".strip()

    def most_usage(self) -> Usage:
        """An upper bound. A schema may be sent twice."""
        size = _REQUEST_TOKENS + size_of(self.system) + sum(message.size for message in self.messages)
        if self.schema is not None:
            size += 2 * len(json.dumps(self.schema)) + (_PREAMBLE_TOKENS if self.model.startswith("anthropic/") else 0)
        if self.tools:
            size += _PREAMBLE_TOKENS + len(json.dumps([vars(tool) for tool in self.tools]))
        return Usage(size, self.max_tokens)


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)


@dataclass(frozen=True)
class Reply:
    message: Message
    ending: Ending
    usage: Usage | None


def usage(input_tokens: Json, output_tokens: Json, cached: Json = 0, written: Json = 0) -> Usage | None:
    """A server's figures, or None if they are missing or make no sense."""
    figures = (input_tokens, output_tokens, cached or 0, written or 0)
    if not all(type(figure) is int and 0 <= figure < 10**9 for figure in figures):
        return None
    return Usage(*figures) if sum(figures[2:]) <= input_tokens and input_tokens + output_tokens else None


class UnreadableReply(Exception):
    """The server answered with success, but not in the provider's format."""


class BrokenStream(Exception):
    """The stream ended before the reply did."""


class Oversized(Exception):
    """The reply is larger than any that a model gives."""


class ErrorInReply(Exception):
    """The server answered with success, and then reported an error."""

    def __init__(self, error: Json) -> None:
        self.error = error
        self.begun = False
        """Whether the model had begun to answer, and so may have been paid."""
