"""Makes any history one that providers take: what a model once wrote must never get a later request refused."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from perdure.graph.values import Json
from perdure.llm.exchange import Message, Request, Tool, ToolCall

NOTHING = "(empty)"
IMAGE_DETAIL = {"detail": "high"}
"""Without it, OpenAI's newer models take an image at its full size, and its cost has no bound."""

_plain = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


def blank(text: str) -> bool:
    return not text or text.isspace()


def said(message: Message) -> bool:
    """False for an empty reply, which is left out."""
    return bool(message.calls) or not blank(message.text)


def name_of(call: ToolCall) -> str:
    return call.name if _plain(call.name) else re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "_"


def input_of(call: ToolCall) -> dict[str, Json]:
    return {"invalid_arguments": call.arguments} if call.parsed is None else call.parsed


def arguments_of(call: ToolCall) -> str:
    return to_json(input_of(call)).decode() if call.parsed is None else call.arguments


def with_fit_ids(messages: Sequence[Message], longest: int) -> Sequence[Message]:
    """Replaces the ids that a provider refuses: odd ones of another provider, and those that were used before."""
    ids = [call.id for message in messages for call in message.calls]
    if not ids or (len(set(ids)) == len(ids) and max(map(len, ids)) <= longest and all(map(_plain, ids))):
        return messages
    used, latest, fit = set[str](), dict[str, str](), []
    for message in messages:
        calls = []
        for call in message.calls:
            id, number = call.id, len(used)
            while id in used or len(id) > longest or not _plain(id):
                id, number = f"call_{number}", number + 1
            used.add(id)
            latest[call.id] = id
            calls.append(replace(call, id=id))
        answered = latest.get(message.call_id, message.call_id)
        same = answered == message.call_id and calls == list(message.calls)
        fit.append(message if same else replace(message, calls=calls, call_id=answered))
    return fit


class Encoded(list[bytes]):
    """A JSON array whose items are encoded already."""


def encode(message: Message, way: str, items: list[Json]) -> bytes:
    """The items of an array, without its brackets. `way` names all that they depend on besides the message."""
    message.encodings.clear()
    encoded = message.encodings[way] = to_json(items, inf_nan_mode="null")[1:-1]
    return encoded


def native_of(message: Message, request: Request, protocol: str) -> dict[str, Json]:
    native = message.native
    return native if native and (native.get("model"), native.get("protocol")) == (request.model, protocol) else {}


def in_order(message: Message, native: dict[str, Json]) -> Iterator[tuple[str, Any]]:
    """A reply's parts as the model gave them: ("kept", block), ("text", (text, fields)) and ("call", call).

    `native` holds the thinking, and only the places of the text and the calls, so that nothing is stored twice.
    """
    start, calls = 0, iter(message.calls)
    for part in native.get("parts", ()):
        if "kept" in part:
            yield "kept", part["kept"]
        elif "text" in part:
            text, start = message.text[start : start + part["text"]], start + part["text"]
            if not blank(text):
                yield "text", (text, part.get("fields", {}))
        elif call := next(calls, None):
            yield "call", call
    if not blank(rest := message.text[start:]):
        yield "text", (rest, {})
    for call in calls:
        yield "call", call


def parameters_of(tool: Tool) -> Json:
    return with_items({"type": "object", "properties": {}} | (tool.schema or {}))


def with_items(schema: Json) -> Json:
    """The same schema, with `items` on each array, which OpenAI insists on."""
    if isinstance(schema, list):
        return [with_items(arm) for arm in schema]
    if not isinstance(schema, dict):
        return schema
    whole = {"items": {}, **schema} if schema.get("type") == "array" else dict(schema)
    for key in whole.keys() & {"properties", "$defs"}:
        whole[key] = {name: with_items(inner) for name, inner in whole[key].items()}
    for key in whole.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        whole[key] = with_items(whole[key])
    return whole
