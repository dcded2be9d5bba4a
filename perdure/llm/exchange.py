"""A request to a model and its reply, the same for every provider."""

import json
from dataclasses import dataclass, field
from typing import Literal

from perdure.graph.values import Json

_FRAMING_TOKENS = 200


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str
    system: str
    max_tokens: int
    schema: Json = None

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]

    def system_with_schema(self) -> str:
        """For a server that cannot be relied on to enforce the schema."""
        return f"{self.system}\n\nReply with JSON alone, matching this schema: {json.dumps(self.schema)}".strip()

    def most_usage(self) -> "Usage":
        """An upper bound: no tokeniser makes more tokens than there are bytes. A schema may be sent twice."""
        size = len(self.prompt.encode()) + len(self.system.encode()) + 2 * len(ascii(self.schema))
        return Usage(size + _FRAMING_TOKENS, self.max_tokens)


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    """All of them, cached ones included."""
    output_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    text: str
    ending: Literal["done", "cut-off", "refused"]
    usage: Usage | None


def usage(input_tokens: object, output_tokens: object, cached_tokens: object) -> Usage | None:
    """A server's figures, or None if they are missing or make no sense."""
    cached = cached_tokens or 0
    if isinstance(input_tokens, int) and isinstance(output_tokens, int) and isinstance(cached, int):
        plausible = 0 <= cached <= input_tokens < 10**9 and 0 <= output_tokens < 10**9
        return Usage(input_tokens, output_tokens, cached) if plausible and input_tokens + output_tokens else None
    return None


class UnreadableReply(Exception):
    """The server answered with success, but not in the provider's format."""
