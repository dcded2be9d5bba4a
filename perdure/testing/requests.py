"""Reads a request in each protocol, and refuses one that is not well formed."""

import base64
import re
from dataclasses import replace
from functools import reduce
from operator import getitem

from pydantic_core import to_json

from perdure.graph.values import Json
from perdure.llm.exchange import Image, Message, Tool, ToolCall
from perdure.llm.media import image_format
from perdure.testing.script import Received, Refusal

_plain = re.compile(r"[a-zA-Z0-9_-]+").fullmatch


def read_chat(request: Received) -> None:
    body = request.body
    for sent in body["messages"]:
        text, images = _content(sent.get("content"), "text")
        match sent["role"]:
            case "system" | "developer":
                request.system += text
            case "user":
                request.messages.append(Message("user", text, images))
            case "tool":
                if images:
                    raise Refusal("Image URLs are only allowed for messages with role 'user'.")
                request.messages.append(Message("tool", text, call_id=sent["tool_call_id"]))
            case "assistant":
                if sent.get("tool_calls") == [] or (sent.get("content") is None and "tool_calls" not in sent):
                    raise Refusal("An assistant message needs content or at least one tool call.")
                calls = tuple(
                    ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
                    for call in sent.get("tool_calls", ())
                )
                if any(call.parsed is None for call in calls):  # Servers that fill a chat template parse them.
                    raise Refusal("The arguments of a tool call must be a JSON object.")
                thinking = [{"reasoning_content": sent["reasoning_content"]}] if "reasoning_content" in sent else None
                request.messages.append(Message("assistant", text, calls=calls, native=thinking))
            case role:
                raise Refusal(f"Invalid value: '{role}'. It is not a role.")
    if "stream_options" in body and not body.get("stream"):
        raise Refusal("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    _openai_shapes(
        request,
        [tool["function"] for tool in body.get("tools", ())],
        body.get("response_format", {}).get("json_schema"),
    )


def read_responses(request: Received) -> None:
    body, messages = request.body, request.messages
    request.system = body.get("instructions") or ""
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for item in items:
        kind, role = item.get("type", "message"), item.get("role")
        if kind == "function_call_output":
            messages.append(Message("tool", *_content(item["output"], "input_text"), call_id=item["call_id"]))
        elif role in ("system", "developer"):
            request.system += _content(item["content"], "input_text")[0]
        elif role == "user":
            messages.append(Message("user", *_content(item["content"], "input_text")))
        else:
            last = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant")
            text, calls, thinking = last.text, last.calls, last.native
            if kind == "function_call":
                calls = (*calls, ToolCall(item["call_id"], item["name"], item["arguments"]))
            elif kind == "reasoning":
                thinking = [*(thinking or ()), item]
            else:
                text += _content(item["content"], "output_text")[0]
            messages.append(Message("assistant", text, calls=calls, native=thinking))
    if any(message.native and not (message.text or message.calls) for message in messages):
        raise Refusal("An item of type 'reasoning' was provided without its required following item.")
    if body.get("max_output_tokens", 16) < 16:
        raise Refusal("Invalid 'max_output_tokens': expected a value >= 16.", "integer_below_min_value")
    shape = body.get("text", {}).get("format", {})
    _openai_shapes(request, body.get("tools", ()), shape if shape.get("type") == "json_schema" else None)


def _content(content: Json, text_type: str) -> tuple[str, tuple[Image, ...]]:
    if isinstance(content, str | None):
        return content or "", ()
    if not content:
        raise Refusal("Invalid 'content': empty array.", "empty_array")
    text, images = "", []
    for part in content:
        if part["type"] == text_type:
            text += part["text"]
        elif part["type"] == ("image_url" if text_type == "text" else "input_image"):
            url = part["image_url"]["url"] if text_type == "text" else part["image_url"]
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            images.append(_image(media_type, data))
        else:
            raise Refusal(f"Invalid value: '{part['type']}'. It is not a type of content that can stand here.")
    return text, tuple(images)


def _image(media_type: str, data: str) -> Image:
    content = base64.b64decode(data, validate=True)
    if media_type != f"image/{image_format(content)}":
        raise Refusal("The image does not match its media type.", "invalid_image_format")
    return Image(media_type, content)


def _openai_shapes(request: Received, functions: list[Json], shape: Json) -> None:
    request.tools = [Tool(tool["name"], tool.get("description", ""), tool.get("parameters")) for tool in functions]
    request.schema = shape and shape["schema"]
    for holder in (*functions, *([shape] if shape else ())):
        if (schema := holder.get("parameters", holder.get("schema"))) is not None:
            if schema.get("type") != "object":
                raise Refusal(f"Invalid schema for '{holder['name']}': it must be of type 'object'.")
            _check_schema(schema, closed=bool(holder.get("strict")), required=bool(holder.get("strict")))


def _check_schema(schema: Json, *, closed: bool, required: bool) -> None:
    if not isinstance(schema, dict):
        return
    fields = schema.get("properties", {})
    if schema.get("type") == "array" and "items" not in schema and closed == required:
        raise Refusal("Invalid schema: array schema missing items.", "invalid_json_schema")
    if closed and not schema.keys() & {"type", "anyOf", "allOf", "$ref", "enum", "const"}:
        raise Refusal("Invalid schema: a schema must have a 'type' key.", "invalid_json_schema")
    if closed and schema.get("type") == "object" and schema.get("additionalProperties") is not False:
        raise Refusal("Invalid schema: 'additionalProperties' must be false.", "invalid_json_schema")
    if required and set(schema.get("required", ())) != set(fields):
        raise Refusal("Invalid schema: 'required' must list every key in properties.", "invalid_json_schema")
    if required and any(mark in str(text) for text in (*fields, *schema.get("enum", ())) for mark in '"\n'):
        raise Refusal("Invalid schema: quotes and line breaks are not allowed in its literals.", "invalid_json_schema")
    for inner in (*fields.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ()), schema.get("items")):
        _check_schema(inner, closed=closed, required=required)


def read_messages(request: Received) -> None:
    body = request.body
    request.system = _blocks(body["system"])[0] if body.get("system") else ""
    for turn in body["messages"]:
        if not (content := turn["content"]):
            raise Refusal("messages: all messages must have non-empty content.")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if turn["role"] == "assistant":
            request.messages.append(_assistant(blocks))
        elif turn["role"] == "user":
            _user(blocks, request.messages)
        else:
            raise Refusal(f'messages: Unexpected role "{turn["role"]}".')
    if "max_tokens" not in body:
        raise Refusal("max_tokens: Field required.")
    if request.raw.count(b'"cache_control":') > 4:
        raise Refusal("A maximum of 4 blocks with cache_control may be provided.")
    request.tools = [Tool(t["name"], t.get("description", ""), t["input_schema"]) for t in body.get("tools", ())]
    if any(tool.schema.get("type") != "object" or tool.schema.keys() & {"anyOf", "oneOf"} for tool in request.tools):
        raise Refusal("tools: input_schema must be of type 'object', with no anyOf or oneOf at the top level.")
    request.schema = body.get("output_config", {}).get("format", {}).get("schema")
    _check_schema(request.schema, closed=True, required=False)
    if request.schema:
        _check_references(request.schema, request.schema, ())


def _check_references(part: Json, schema: Json, followed: tuple[str, ...]) -> None:
    if isinstance(part, dict) and isinstance(pointer := part.get("$ref"), str):
        if pointer in followed:
            raise Refusal("Circular reference detected in schema definitions.")
        _check_references(reduce(getitem, pointer.split("/")[1:], schema), schema, (*followed, pointer))
    for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _check_references(inner, schema, followed)


def _assistant(blocks: list[Json]) -> Message:
    text, calls, thinking = "", [], []
    for block in blocks:
        if block["type"] == "tool_use":
            if not isinstance(block["input"], dict) or not _plain(block["id"]):
                raise Refusal("tool_use: input must be an object, and id must match '^[a-zA-Z0-9_-]+$'.")
            calls.append(ToolCall(block["id"], block["name"], to_json(block["input"]).decode()))
        elif block["type"] in ("thinking", "redacted_thinking"):
            thinking.append(block)
        else:
            text += _blocks([block])[0]
    if thinking and blocks[0] is not thinking[0]:
        raise Refusal("If an assistant message contains any thinking blocks, the first block must be one.")
    return Message("assistant", text, calls=tuple(calls), native=thinking or None)


def _user(blocks: list[Json], messages: list[Message]) -> None:
    """Each text is a message of its own, with the images before it."""
    for block in blocks:
        if block["type"] == "tool_result":
            text, images = _blocks(block["content"]) if block.get("content") else ("", ())
            if block.get("is_error") and not (text or images):
                raise Refusal("tool_result: content cannot be empty if `is_error` is true.")
            messages.append(Message("tool", text, images, (), block["tool_use_id"], bool(block.get("is_error"))))
            continue
        text, images = _blocks([block])
        if messages and messages[-1].role == "user" and not messages[-1].text:
            messages[-1] = replace(messages[-1], text=text, images=(*messages[-1].images, *images))
        else:
            messages.append(Message("user", text, images))


def _blocks(content: Json) -> tuple[str, tuple[Image, ...]]:
    if isinstance(content, str):
        return content, ()
    text, images = "", []
    for block in content:
        if block["type"] == "image":
            images.append(_image(block["source"]["media_type"], block["source"]["data"]))
        elif not block["text"] or block["text"].isspace():
            raise Refusal("messages: text content blocks must contain non-whitespace text.")
        else:
            text += block["text"]
    return text, tuple(images)


READERS = {"chat": read_chat, "responses": read_responses, "messages": read_messages}
