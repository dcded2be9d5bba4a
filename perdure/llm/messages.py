"""Anthropic's Messages protocol."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

import anthropic
from pydantic_core import to_json

from perdure.graph.values import Json
from perdure.llm import history, reading
from perdure.llm.catalogue import LEAST_BUDGET, traits_of
from perdure.llm.exchange import Ending, ErrorInReply, Message, Reply, Request, Usage, usage

PATH = "/v1/messages"

_BREAKPOINT = {"type": "ephemeral"}
_OPENINGS = {
    role: b'{"role":"%s","content":[' % speaker
    for role, speaker in (("user", b"user"), ("tool", b"user"), ("assistant", b"assistant"))
}
_THINKING = ("thinking", "redacted_thinking")
_SHARES = {"minimal": 0, "low": 0.25, "medium": 0.5, "high": 0.7, "xhigh": 0.8, "max": 0.8}
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
_ENDINGS: dict[str | None, Ending] = {
    "max_tokens": "cut-off",
    "pause_turn": "cut-off",
    "refusal": "refused",
    "model_context_window_exceeded": "context-too-long",
}


def body(request: Request) -> dict[str, Any]:
    schema = _enforceable(request.schema) if request.schema is not None and traits_of(request.model).schemas else None
    system: Json = request.system if request.schema is None or schema else request.system_with_schema()
    system = None if history.blank(system) else system
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": history.parameters_of(tool)}
        for tool in request.tools
    ]
    if request.cache:
        system = system and [{"type": "text", "text": system}]
        for block in (system or tools)[-1:]:
            block["cache_control"] = _BREAKPOINT
    thinking = _thinking(request)
    output: dict[str, Json] = {"format": {"type": "json_schema", "schema": schema}} if schema else {}
    if thinking and thinking["type"] == "adaptive":
        output["effort"] = "low" if request.reasoning == "minimal" else request.reasoning
    return {
        "model": request.name,
        "max_tokens": request.max_tokens,
        "system": system,
        "messages": _turns(request),
        "tools": tools or None,
        "output_config": output or None,
        "thinking": thinking,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "stop_sequences": request.stop or None,
        "stream": request.stream or None,
    }


def _thinking(request: Request) -> Json:
    traits = traits_of(request.model)
    if request.reasoning in (None, "none"):
        return request.reasoning and {"type": traits.thinking_off}
    if traits.thinking_budget:
        budget = int(request.max_tokens * _SHARES[str(request.reasoning)])
        return {"type": "enabled", "budget_tokens": max(budget, LEAST_BUDGET)}
    return {"type": "adaptive", "display": "summarized"}


def _start(request: Request) -> int | None:
    """Some models refuse thinking once anything before it has changed, as it does when a history is compacted.

    For those, this plus the sizes of the messages before a reply stands for what the reply followed.
    """
    if not traits_of(request.model).binds_thinking:
        return None
    return zlib.crc32(to_json([request.system, [vars(tool) for tool in request.tools]]))


def _turns(request: Request) -> list[Json]:
    """Messages of one speaker in a row make one turn. It is put together from bytes, as that is many times faster."""
    messages, place = request.messages, _start(request)
    if len(messages) == 1 and not (request.cache or messages[0].images or history.blank(messages[0].text)):
        return [{"role": messages[0].role, "content": messages[0].text}]
    way, sent, speaker, ends = f"messages {request.model}", history.Encoded(), None, list[int]()
    for message, fit in zip(messages, history.with_fit_ids(messages, 64), strict=True):
        own = way
        if place is not None:
            own = way if not message.native or message.native.get("place") == place else f"{way}, without thinking"
            place += message.size
        if encoded := fit.encodings.get(own) or history.encode(fit, own, _blocks(fit, request, thinking=own is way)):
            if (opening := _OPENINGS[message.role]) != speaker:
                ends.append(len(sent) - 1)
                encoded, speaker = opening + encoded, opening
            sent.append(encoded)
    ends = [*ends, len(sent) - 1][1:]
    # The cache is searched only 20 blocks back from a breakpoint, so the last request's end is marked again.
    for end in ends[:-4:-2] if request.cache and speaker == _OPENINGS["user"] else ():
        sent[end] = b'%s,"cache_control":%s}' % (sent[end][:-1], to_json(_BREAKPOINT))
    for end in ends:
        sent[end] += b"]}"
    return sent


def _blocks(message: Message, request: Request, *, thinking: bool) -> list[Json]:
    if message.role == "user":
        return _content(message)
    if message.role == "tool":
        content = _content(message) if message.images or history.blank(message.text) else message.text
        failed = {"is_error": True} if message.failed else {}
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": content, **failed}]
    blocks: list[Json] = []
    for kind, part in history.in_order(message, history.native_of(message, request, "messages") if thinking else {}):
        if kind == "call":
            call = {"name": history.name_of(part), "input": history.input_of(part)}
            blocks.append({"type": "tool_use", "id": part.id, **call})
        else:
            blocks.append({"type": "text", "text": part[0]} if kind == "text" else part)
    return blocks if history.said(message) else []


def _content(message: Message) -> list[Json]:
    blocks: list[Json] = [
        {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}
        for image in message.images
    ]
    if not history.blank(message.text):
        blocks.append({"type": "text", "text": message.text})
    return blocks or [{"type": "text", "text": history.NOTHING}]


def _enforceable(schema: Json) -> Json:
    """The schema as the API takes it, or None if it would be refused, or forbid what the schema asks for."""
    try:
        definitions = {f"#/$defs/{name}": inner for name, inner in schema.get("$defs", {}).items()}
        uses = {name: _references(inner) for name, inner in definitions.items()}
        TopologicalSorter(uses).prepare()  # Raises a ValueError for a cycle.
        if _references(schema) <= definitions.keys() and not any(map(_is_open, _parts(schema))):
            return anthropic.transform_schema(schema)
    except (ValueError, AssertionError, AttributeError, TypeError):
        pass
    return None


def _parts(schema: Json) -> Iterator[dict[str, Json]]:
    if isinstance(schema, dict):
        yield schema
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _parts(inner)


def _references(schema: Json) -> set[str]:
    return {part["$ref"] for part in _parts(schema) if "$ref" in part}


def _is_open(part: dict[str, Json]) -> bool:
    """Whether it is an object that asks for fields which it does not name."""
    kind = part.get("type")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        return False
    return bool(not part.get("properties") or part.get("additionalProperties") or part.get("patternProperties"))


class Reader(reading.Reader):
    def __init__(self, request: Request, listener: reading.Listener) -> None:
        super().__init__(request, listener)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._used: dict[str, Json] = {}
        self._stop: str | None = None

    def take_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._used = {**(event["message"].get("usage") or {}), "output_tokens": None}
            case "content_block_start":
                self._take_block(event["index"], event["content_block"])
            case "content_block_delta" if field := _DELTAS.get(event["delta"]["type"]):
                self._pieces[event["index"], field].append(event["delta"][field])
                if field in ("text", "thinking"):
                    self.show(event["delta"][field], field)
            case "message_delta":
                self._stop = event["delta"].get("stop_reason")
                self._used |= {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
            case "message_stop":
                self.whole = self.over = True
            case "error":
                raise ErrorInReply(event)

    def take_body(self, body: Json) -> None:
        self._stop, self._used = body.get("stop_reason"), body.get("usage") or {}
        for index, block in enumerate(body["content"]):
            self._take_block(index, block)

    def reply(self) -> Reply:
        if self._stop == "schema_enforcement_failed":  # Anthropic says to discard it, and to run none of its calls.
            return Reply(Message("assistant"), "done", self._usage())
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        texts, calls, parts = list[str](), list[Any](), list[Json]()
        for block in self._blocks.values():
            if block["type"] == "text":
                texts.append(reading.clean(block["text"]))
                parts.append({"text": len(texts[-1])})
            elif block["type"] == "tool_use":
                calls.append((block.get("id"), block.get("name"), block.get("partial_json") or block.get("input")))
                parts.append({"call": True})
            elif block["type"] in _THINKING:
                parts.append({"kept": block})
        native: dict[str, Json] = {"parts": parts} if any("kept" in part for part in parts) else {}
        if native and (start := _start(self.request)) is not None:
            native["place"] = start + sum(message.size for message in self.request.messages)
        message = self.message("".join(texts), calls, "messages", **native)
        return Reply(message, _ENDINGS.get(self._stop, "done"), self._usage())

    def _take_block(self, index: int, block: Json) -> None:
        self._blocks[index], self.begun = block, True
        if block["type"] in ("text", "thinking"):
            self.show(block.get(block["type"]), block["type"])

    def _usage(self) -> Usage | None:
        used = self._used
        read, written = used.get("cache_read_input_tokens") or 0, used.get("cache_creation_input_tokens") or 0
        figures = [used.get("input_tokens"), read, written]
        total = sum(figure for figure in figures if figure) if all(type(f) is int for f in figures) else None
        return usage(total, used.get("output_tokens"), read, written)
