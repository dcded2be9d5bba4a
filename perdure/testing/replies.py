"""Writes an answer in each protocol: as one body, and as the events of a stream."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from perdure.graph.values import Json
from perdure.llm.exchange import ToolCall
from perdure.testing.script import Answer, Failure, Received

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def error_body(failure: Failure, protocol: str) -> Json:
    status, usual = failure.status, "invalid_request_error"
    if protocol == "messages":
        kind = _ANTHROPIC_ERRORS.get(status, "api_error" if status >= 500 else usual)
        return {"type": "error", "error": {"type": kind, "message": failure.message}}
    code = failure.code or {429: "rate_limit_exceeded"}.get(status)
    kind = "server_error" if status >= 500 else str(code) if status == 429 else usual
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


def error_event(failure: Failure, protocol: str) -> Json:
    body = error_body(failure, protocol)
    if protocol != "responses":
        return body
    error = {"code": body["error"]["code"] or body["error"]["type"], "message": failure.message}
    return {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": error}}


def _pieces(text: str) -> Iterator[str]:
    step = max(8, len(text) // 50)
    return (text[start : start + step] for start in range(0, len(text), step))


@dataclass
class Turn:
    """An answer to one request. Each protocol's method gives the body, and the events with where their end begins."""

    request: Received
    answer: Answer
    number: int
    calls: list[ToolCall]
    signature: str

    @property
    def tokens(self) -> tuple[int, int]:
        size = len(self.answer.text + self.answer.thinking) + sum(len(call.arguments) for call in self.calls)
        return self.answer.tokens or (self.request.tokens, size // 4 + 1)

    def _openai_usage(self, read: str, written: str) -> Json:
        details = {"cached_tokens": self.answer.cached[0], "cache_write_tokens": self.answer.cached[1]}
        return {
            f"{read}_tokens": self.tokens[0],
            f"{written}_tokens": self.tokens[1],
            "total_tokens": sum(self.tokens),
            f"{read}_tokens_details": details,
            f"{written}_tokens_details": {"reasoning_tokens": 0},
        }

    def chat(self) -> tuple[Json, list[Json], list[Json]]:
        answer, used = self.answer, self._openai_usage("prompt", "completion")
        head = {"id": f"chatcmpl-{self.number}", "created": 1, "model": self.request.model}
        finish = "length" if answer.ending == "cut-off" else "tool_calls" if self.calls else "stop"
        field, text = ("refusal", answer.text or "No.") if answer.ending == "refused" else ("content", answer.text)
        message: Json = {"role": "assistant", "content": None, "refusal": None, field: text or None}
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        if answer.thinking:
            message["reasoning_content"] = answer.thinking
            deltas += [{"reasoning_content": piece} for piece in _pieces(answer.thinking)]
        deltas += [{field: piece} for piece in _pieces(text)]
        for index, call in enumerate(self.calls):
            sent = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            message.setdefault("tool_calls", []).append(sent)
            deltas.append({"tool_calls": [{**sent, "index": index, "function": {"name": call.name, "arguments": ""}}]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in _pieces(call.arguments)
            ]

        def chunk(delta: Json, finish: str | None = None) -> Json:
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            return {**head, "object": "chat.completion.chunk", "choices": choices}

        end = [chunk({}, finish)]
        if self.request.body.get("stream_options", {}).get("include_usage"):
            end.append({**chunk({}), "choices": [], "usage": used})
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        body = {**head, "object": "chat.completion", "choices": choices, "usage": used}
        return body, [chunk(delta) for delta in deltas], [*end, "[DONE]"]

    def responses(self) -> tuple[Json, list[Json], list[Json]]:
        answer, items = self.answer, list[Json]()
        if answer.thinking:
            summary = [{"type": "summary_text", "text": answer.thinking}]
            items.append({"type": "reasoning", "summary": summary, "encrypted_content": self.signature})
        if answer.text or answer.ending == "refused":
            part: Json = {"type": "output_text", "text": answer.text, "annotations": []}
            part = {"type": "refusal", "refusal": answer.text or "No."} if answer.ending == "refused" else part
            items.append({"type": "message", "role": "assistant", "status": "completed", "content": [part]})
        items += [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments} for c in self.calls
        ]
        status = "incomplete" if answer.ending == "cut-off" else "completed"
        head = {"id": f"resp_{self.number}", "object": "response", "created_at": 1, "model": self.request.model}
        head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
        events: list[Json] = [{"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}]
        for index, item in enumerate(items):
            item["id"] = f"{item['type'][:2]}_{self.number}_{index}"
            events += [{"output_index": index, **event} for event in _item_events(item)]
        body = {**head, "status": status, "output": items, "usage": self._openai_usage("input", "output")}
        body["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        events.append({"type": f"response.{status}", "response": body})
        events = [{**event, "sequence_number": number} for number, event in enumerate(events)]
        return body, events[:-1], events[-1:]

    def messages(self) -> tuple[Json, list[Json], list[Json]]:
        answer, (read, written) = self.answer, self.answer.cached
        parts: list[tuple[Json, Json, list[Json]]] = []  # Each block whole, as it starts, and its deltas.
        if answer.thinking:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(answer.thinking)]
            deltas.append({"type": "signature_delta", "signature": self.signature})
            block: Json = {"type": "thinking", "thinking": answer.thinking, "signature": self.signature}
            parts.append((block, {**block, "thinking": "", "signature": ""}, deltas))
        if answer.text:
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(answer.text)]
            parts.append(({"type": "text", "text": answer.text}, {"type": "text", "text": ""}, deltas))
        for call in self.calls:
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(call.arguments)]
            parts.append(({**block, "input": call.arguments if call.parsed is None else call.parsed}, block, deltas))
        stops = {"cut-off": "max_tokens", "refused": "refusal"}
        stop = {
            "stop_reason": stops.get(answer.ending, "tool_use" if self.calls else "end_turn"),
            "stop_sequence": None,
        }
        used = {"input_tokens": self.tokens[0] - read - written, "output_tokens": self.tokens[1]}
        used |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        head = {"id": f"msg_{self.number}", "type": "message", "role": "assistant", "model": self.request.model}
        opening: Json = {**head, "content": [], "stop_reason": None, "usage": {**used, "output_tokens": 1}}
        events: list[Json] = [{"type": "message_start", "message": opening}, {"type": "ping"}]
        for index, (_, start, deltas) in enumerate(parts):
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        end = [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": self.tokens[1]}}]
        body = {**head, "content": [part[0] for part in parts], **stop, "usage": used}
        return body, events, [*end, {"type": "message_stop"}]


def _item_events(item: Json) -> Iterator[Json]:
    def event(kind: str, **fields: Json) -> Json:
        return {"type": f"response.{kind}", "item_id": item["id"], **fields}

    empty: Json = {"summary": [], "content": [], "arguments": "", "encrypted_content": None}
    yield event("output_item.added", item={key: empty.get(key, value) for key, value in item.items()})
    for part in item.get("summary", ()):
        yield event("reasoning_summary_part.added", summary_index=0, part={**part, "text": ""})
        yield from (event("reasoning_summary_text.delta", summary_index=0, delta=p) for p in _pieces(part["text"]))
    for part in item.get("content", ()):
        field = "refusal" if part["type"] == "refusal" else "text"
        yield event("content_part.added", content_index=0, part={**part, field: ""})
        yield from (event(f"{part['type']}.delta", content_index=0, logprobs=[], delta=p) for p in _pieces(part[field]))
        yield event("content_part.done", content_index=0, part=part)
    yield from (event("function_call_arguments.delta", delta=piece) for piece in _pieces(item.get("arguments", "")))
    yield event("output_item.done", item=item)


def encoded(event: Json) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
