"""OpenAI's Responses protocol. Nothing is stored there: reasoning comes encrypted, and goes back so."""

from typing import Any

from perdure.graph.values import Json
from perdure.llm import history, reading
from perdure.llm.chat import format_of
from perdure.llm.exchange import Ending, ErrorInReply, Message, Reply, Request, usage

PATH = "/responses"

_SHOWN = {
    "response.output_text.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
}


def body(request: Request) -> dict[str, Any]:
    shape = format_of(request)
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": history.parameters_of(tool)}
        for tool in request.tools
    ]
    summary = {} if request.reasoning == "none" else {"summary": "auto"}
    return {
        "model": request.name,
        "instructions": (request.system if request.schema is None or shape else request.system_with_schema()) or None,
        "input": _input(request),
        "max_output_tokens": request.max_tokens,
        "text": shape and {"format": {"type": "json_schema", **shape}},
        # Strict is the default here, and would make every parameter required.
        "tools": [{"type": "function", "strict": False, **tool} for tool in tools] or None,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "reasoning": request.reasoning and {"effort": request.reasoning, **summary},
        "store": False,
        "stream": request.stream or None,
    }


def _input(request: Request) -> history.Encoded:
    way = f"responses {request.model}"
    return history.Encoded(
        encoded
        for message in history.with_fit_ids(request.messages, 64)
        if (encoded := message.encodings.get(way) or history.encode(message, way, _items(message, request)))
    )


def _items(message: Message, request: Request) -> list[Json]:
    if message.role == "user":
        return [{"role": "user", "content": _content(message)}]
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.call_id, "output": _content(message)}]
    items: list[Json] = []
    for kind, part in history.in_order(message, history.native_of(message, request, "responses")):
        if kind == "call":
            call = {"name": history.name_of(part), "arguments": history.arguments_of(part)}
            items.append({"type": "function_call", "call_id": part.id, **call})
        elif kind == "text":
            text = [{"type": "output_text", "text": part[0], "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": text, **part[1]})
        else:
            items.append(part)
    return items if history.said(message) else []


def _content(message: Message) -> Json:
    if not message.images:
        return message.text or history.NOTHING
    parts = [{"type": "input_image", "image_url": image.url, **history.IMAGE_DETAIL} for image in message.images]
    return parts + [{"type": "input_text", "text": message.text}] * bool(message.text)


class Reader(reading.Reader):
    def __init__(self, request: Request, listener: reading.Listener) -> None:
        super().__init__(request, listener)
        self._items: list[Json] = []
        self._response: Json = {}

    def take_event(self, event: Json) -> None:
        match event.get("type"):
            case kind if kind in _SHOWN:
                self.show(event["delta"], _SHOWN[kind])
            case "response.output_item.added":
                self.begun = True
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response, self.whole, self.over = event["response"], True, True
            case "response.failed":
                raise ErrorInReply(event["response"].get("error") or "The model failed.")
            case "error":
                raise ErrorInReply(event)

    def take_body(self, body: Json) -> None:
        self._response = body
        for item in body["output"]:
            for part in (item.get("summary") or []) + (item.get("content") or []):
                self.show(part.get("text"), "thinking" if item["type"] == "reasoning" else "text")

    def reply(self) -> Reply:
        response = self._response
        texts, refusals, calls, parts = list[str](), list[str](), list[Any](), list[Json]()
        for item in response.get("output") or self._items:
            if item["type"] == "function_call":
                calls.append((item.get("call_id"), item.get("name"), item.get("arguments")))
                parts.append({"call": True})
            elif item["type"] == "message":
                texts.append(reading.clean("".join(part.get("text", "") for part in item["content"])))
                refusals += [part["refusal"] for part in item["content"] if part["type"] == "refusal"]
                fields = {"fields": {"phase": item["phase"]}} if item.get("phase") else {}
                parts.append({"text": len(texts[-1]), **fields})
            elif item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                parts.append({"kept": item})
        used = response.get("usage") or {}
        cache = used.get("input_tokens_details") or {}
        read, written = cache.get("cached_tokens"), cache.get("cache_write_tokens")
        ending: Ending = "done"
        if refusals or (response.get("incomplete_details") or {}).get("reason") == "content_filter":
            ending = "refused"
        elif response.get("status") not in (None, "completed"):
            ending = "cut-off"
        elif "incomplete_details" not in response and used.get("output_tokens") == self.request.max_tokens:
            ending = "cut-off"  # llama.cpp calls every reply completed.
        parts = parts if any("kept" in part or "fields" in part for part in parts) else []
        message = self.message("".join(refusals or texts), calls, "responses", parts=parts)
        return Reply(message, ending, usage(used.get("input_tokens"), used.get("output_tokens"), read, written))
