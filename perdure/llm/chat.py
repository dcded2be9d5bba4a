"""The Chat Completions protocol, which many servers speak, each a little differently."""

from collections import defaultdict
from typing import Any

from pydantic_core import to_json

from perdure.graph.values import Json
from perdure.llm import history, reading
from perdure.llm.catalogue import traits_of
from perdure.llm.exchange import Ending, ErrorInReply, Image, Message, Reply, Request, UnreadableReply, Usage, usage

PATH = "/chat/completions"

_THINKING_FIELDS = ("reasoning_content", "reasoning")
_ENDINGS: dict[str | None, Ending] = {
    "length": "cut-off",
    "content_filter": "refused",
    "model_length": "context-too-long",
}
_FAILURES = ("error", "abort", "aborted", "insufficient_system_resource")
_STRICT_KEYS = {"type", "description", "title", "enum", "properties", "required", "additionalProperties", "items"}


def body(request: Request) -> dict[str, Any]:
    openai, router = request.model.startswith("openai/"), request.model.startswith("openrouter/")
    shape = format_of(request)
    # Many other servers ignore the format, or enforce it without showing it to the model.
    system = request.system if request.schema is None or (shape and openai) else request.system_with_schema()
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": history.parameters_of(tool)}
        for tool in request.tools
    ]
    return {
        "model": request.name,
        "messages": _messages(request, system, openai),
        "max_completion_tokens" if openai else "max_tokens": request.max_tokens,
        "response_format": shape and {"type": "json_schema", "json_schema": shape},
        "tools": [{"type": "function", "function": tool} for tool in tools] or None,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "stop": request.stop or None,
        "reasoning_effort": None if router else request.reasoning,
        "reasoning": {"effort": request.reasoning} if router and request.reasoning else None,
        "cache_control": {"type": "ephemeral"} if request.cache and router and "anthropic/" in request.name else None,
        "stream": request.stream or None,
        "stream_options": {"include_usage": True} if request.stream else None,
    }


def format_of(request: Request) -> dict[str, Json] | None:
    """None if there is no schema, or none that the provider would take."""
    schema = request.schema
    if schema is None or not traits_of(request.model).schemas:
        return None
    if request.model.startswith("openai/") and not (schema.get("type") == "object" and "properties" in schema):
        return None
    return {"name": "result", "schema": history.with_items(schema), "strict": _is_strict(schema)}


def _is_strict(schema: Json) -> bool:
    """Strict mode refuses a schema unless it is closed and fully typed, so ask for it only then."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYS:
        return False
    if any(mark in str(text) for text in (*schema.get("properties", ()), *schema.get("enum", ())) for mark in '"\n'):
        return False  # It refuses these in a name or a literal, too.
    if schema.get("type") == "object":
        fields = schema.get("properties", {})
        closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(fields)
        return closed and all(map(_is_strict, fields.values()))
    return _is_strict(schema.get("items")) if schema.get("type") == "array" else isinstance(schema.get("type"), str)


def _messages(request: Request, system: str, openai: bool) -> history.Encoded:
    way, sent = (
        f"chat {request.model}",
        history.Encoded([to_json({"role": "system", "content": system})] * bool(system)),
    )
    images: list[Image] = []  # A tool's message cannot hold any, so they follow the results of its turn.
    # Other servers may keep state in an id.
    for message in history.with_fit_ids(request.messages, 40) if openai else request.messages:
        if message.role == "tool":
            images += message.images
        elif images:
            sent.append(to_json(_user(Message("user", images=images), request)))
            images = []
        if encoded := message.encodings.get(way) or history.encode(message, way, _items(message, request)):
            sent.append(encoded)
    if images:
        sent.append(to_json(_user(Message("user", images=images), request)))
    return sent


def _items(message: Message, request: Request) -> list[Json]:
    if message.role == "tool":
        return [{"role": "tool", "tool_call_id": message.call_id, "content": message.text or history.NOTHING}]
    if message.role == "user":
        return [_user(message, request)]
    return [_assistant(message, history.native_of(message, request, "chat"))] if history.said(message) else []


def _user(message: Message, request: Request) -> Json:
    if not message.images:
        return {"role": "user", "content": message.text or history.NOTHING}
    detail = history.IMAGE_DETAIL if "openai/" in request.model else {}
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": image.url, **detail}} for image in message.images]
    return {"role": "user", "content": parts + [{"type": "text", "text": message.text}] * bool(message.text)}


def _assistant(message: Message, native: dict[str, Json]) -> Json:
    sent: dict[str, Json] = {"role": "assistant", "content": message.text or None, **native.get("fields", {})}
    if message.calls:
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": history.name_of(call), "arguments": history.arguments_of(call)},
            }
            for call in message.calls
        ]
        for call, extra in zip(sent["tool_calls"], native.get("extras", ()), strict=False):
            call.update({"extra_content": extra} if extra else {})
    return sent


class Reader(reading.Reader):
    def __init__(self, request: Request, listener: reading.Listener) -> None:
        super().__init__(request, listener)
        self._pieces: dict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._calls: list[dict[str, Json]] = []
        self._by_index: dict[Json, dict[str, Json]] = {}
        self._finish: str | None = None
        self._usage: Usage | None = None

    def take_event(self, event: Json) -> None:
        self._count(event.get("usage") or (event.get("x_groq") or {}).get("usage"))
        for choice in event.get("choices") or ():
            self._take(choice, choice.get("delta") or {}, streamed=True)

    def take_body(self, body: Json) -> None:
        self._count(body.get("usage"))
        self._take(body["choices"][0], body["choices"][0]["message"], streamed=False)

    def take_done(self) -> None:
        if not (self.begun or self.whole):
            raise UnreadableReply
        self.whole = self.over = True  # Not every server gives a finish_reason.

    def reply(self) -> Reply:
        joined = {field: "".join(pieces) for field, pieces in self._pieces.items()}
        if refusal := joined.get("refusal"):
            return Reply(self.message(refusal, (), "chat"), "refused", self._usage)
        thinking: dict[str, Json] = {field: joined[field] for field in _THINKING_FIELDS if field in joined}
        extras = [call["extra"] for call in self._calls]
        message = self.message(
            joined.get("content", ""),
            [(call["id"], call["name"], call["object"] or "".join(call["pieces"])) for call in self._calls],
            "chat",
            fields={"reasoning_details": self._details} if self._details else thinking,
            extras=extras if any(extras) else [],
        )
        return Reply(message, _ENDINGS.get(self._finish, "done"), self._usage)

    def _take(self, choice: Json, delta: Json, *, streamed: bool) -> None:
        self.show(delta.get("reasoning_content") or delta.get("reasoning"), "thinking")
        self.show(delta.get("content"))
        for field in ("content", "refusal", *_THINKING_FIELDS):
            if piece := delta.get(field):
                self._pieces[field].append(piece)
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(detail, streamed)
        for part in delta.get("tool_calls") or ():
            self._take_call(part, streamed)
        # Last, since what came with the error has been paid for.
        if choice.get("error") or choice.get("finish_reason") in _FAILURES:
            raise ErrorInReply(choice.get("error") or f"The model failed ({choice['finish_reason']}).")
        if finish := choice.get("finish_reason"):
            self._finish, self.whole = finish, True

    def _take_detail(self, detail: Json, streamed: bool) -> None:
        """OpenRouter streams a block of thinking in pieces, and wants it back whole."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type"))
        last = self._details[-1] if self._details and streamed else {}
        same = all(last.get(key) == detail.get(key) for key in ("type", "index")) and not last.get("signature")
        if field and same:
            text = (last.get(field) or "") + (detail.get(field) or "")
            last.update({key: value for key, value in detail.items() if value}, **{field: text})
        else:
            self._details.append(detail)

    def _take_call(self, part: Json, streamed: bool) -> None:
        self.begun = True
        function, call = part.get("function") or {}, self._by_index.get(part.get("index"))
        # Some servers give every call the same index, or none.
        if call is None or not streamed or (function.get("name") and part.get("id") not in (None, "", call["id"])):
            call = {"id": None, "name": None, "pieces": [], "object": None, "extra": None}
            self._by_index[part.get("index")] = call
            self._calls.append(call)
        for key, value in (
            ("id", part.get("id")),
            ("name", function.get("name")),
            ("extra", part.get("extra_content")),
        ):
            call[key] = call[key] or value
        if isinstance(arguments := function.get("arguments"), str):
            call["pieces"].append(arguments)
        elif arguments:
            call["object"] = arguments

    def _count(self, used: Json) -> None:
        if used:
            cache = used.get("prompt_tokens_details") or {}
            read, written = cache.get("cached_tokens"), cache.get("cache_write_tokens")
            sent, made, total = (used.get(f"{part}_tokens") for part in ("prompt", "completion", "total"))
            if all(type(figure) is int for figure in (sent, made, total)):
                made = max(made, total - sent)  # Some servers count thinking in the total alone.
            self._usage = usage(sent, made, read, written)
