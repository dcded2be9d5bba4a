"""What providers refuse of a well-formed request. None of it comes from Perdure's catalogue, which it is to test."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from perdure.graph.values import Json
from perdure.testing.script import Received, Refusal

_SHARED = "model tools tool_choice temperature top_p stream metadata service_tier"
_OPENAI = f"{_SHARED} store user stream_options parallel_tool_calls prompt_cache_key safety_identifier"
_KNOWN = {
    "chat": f"{_OPENAI} messages max_tokens max_completion_tokens response_format stop reasoning_effort seed n "
    "frequency_penalty presence_penalty logprobs reasoning cache_control",
    "responses": f"{_OPENAI} input instructions max_output_tokens text reasoning include truncation",
    "messages": f"{_SHARED} messages system max_tokens output_config thinking stop_sequences top_k cache_control",
    "embeddings": "model input encoding_format dimensions user",
    "images": "model prompt size quality n response_format output_format background user",
}
_UNSUPPORTED = {
    r"(o\d|gpt-5(-|$))": ("temperature", "top_p", "max_tokens"),
    r"(o3$|o4|gpt-5(-|$))": ("stop",),
    r"gpt-[34]": ("reasoning", "reasoning_effort"),
    r"gpt-image": ("response_format",),
    r"claude-(opus-4-[78]|\w+-5)": ("temperature", "top_p", "top_k"),
}
_BUDGETED = re.compile(r"claude-(3-7|\w+-4(-[015])?(-\d{8})?$)")
_ADAPTIVE = re.compile(r"claude-(opus-4-[78]|\w+-5)")
_BINDING = re.compile(r"claude-[a-z]+-5-\d")
_name = re.compile(r"[a-zA-Z0-9_-]{1,64}").fullmatch


def check_parameters(request: Received, unsupported: Mapping[str, Iterable[str]]) -> None:
    body, model = request.body, request.body["model"]
    if unknown := body.keys() - _KNOWN[request.protocol].split():
        raise Refusal(f"Unknown parameter: '{min(unknown)}'.", "unknown_parameter")
    refused = {name for pattern, names in _UNSUPPORTED.items() if re.match(pattern, model) for name in names}
    if found := body.keys() & {*refused, *unsupported.get(model, ())}:
        message = f"Unsupported parameter: '{min(found)}' is not supported with this model."
        raise Refusal(message, "unsupported_parameter")
    if body.get("tools") == [] and request.protocol == "chat":
        raise Refusal("Invalid 'tools': empty array.", "empty_array")
    if (kind := body.get("thinking", {}).get("type")) in ("enabled", "adaptive"):
        if (_ADAPTIVE if kind == "enabled" else _BUDGETED).match(model):
            raise Refusal(f"thinking.type: '{kind}' is not supported for this model.")
        if kind == "enabled" and not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
            raise Refusal("thinking.budget_tokens must be at least 1024, and less than max_tokens.")
        if body.get("temperature", 1) != 1:
            raise Refusal("`temperature` may only be set to 1 when thinking is enabled.")


def check_history(request: Received) -> None:
    if not request.messages:
        raise Refusal("At least one message is required.")
    names = [tool.name for tool in request.tools]
    if len(set(names)) < len(names):
        raise Refusal("tools: Tool names must be unique.")
    waiting, used = set[str](), set[str]()
    for message in request.messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise Refusal(f"The tool result for '{message.call_id}' follows no such tool call.")
            waiting.remove(message.call_id)
            continue
        if waiting:
            break
        for call in message.calls:
            if not call.id or call.id in (waiting if request.protocol == "chat" else used):
                raise Refusal(f"Tool call ids must be present and unique, but '{call.id}' is not.")
            waiting.add(call.id)
            used.add(call.id)
            names.append(call.name)
    if waiting:
        raise Refusal(f"The tool call '{min(waiting)}' is not followed at once by its result.")
    for name in set(names):
        if not _name(name):
            raise Refusal(f"Invalid tool name '{name}': it does not match '^[a-zA-Z0-9_-]{{1,64}}$'.", "invalid_value")


def check_length(request: Received, window: int) -> None:
    if request.tokens <= window:
        return
    message = {
        "chat": f"This model's maximum context length is {window} tokens. However, your messages resulted in "
        f"{request.tokens} tokens.",
        "responses": "Your input exceeds the context window of this model.",
        "messages": f"prompt is too long: {request.tokens} tokens > {window} maximum",
    }
    raise Refusal(message[request.protocol], "context_length_exceeded")


def signature(request: Received, thinking: str, place: int) -> str:
    """Ties thinking to its model and, for the models that do so, to what came before it."""
    before = (place, request.system, request.messages[0].text) if _BINDING.match(request.model) else ()
    return hashlib.sha256(ascii((request.model, thinking, *before)).encode()).hexdigest()


def check_thinking(request: Received, thought: Mapping[str, str]) -> None:
    """`thought` gives the model behind each call that came with thinking."""
    latest = None
    for place, message in enumerate(request.messages):
        latest = message if message.role == "assistant" else latest
        for block in message.native or () if request.protocol != "chat" else ():
            text, signed = _signed(block)
            if signed != signature(request, text, place):
                raise Refusal("Invalid `signature` in `thinking` block: it was changed, or is another model's.")
    owed = latest and not latest.native and any(thought.get(call.id) == request.model for call in latest.calls)
    if owed and not _BINDING.match(request.model):
        raise Refusal("The thinking of the latest assistant message must be passed back with its tool calls.")


def _signed(block: Json) -> tuple[str, Json]:
    if block["type"] == "reasoning":
        return "".join(part["text"] for part in block["summary"]), block.get("encrypted_content")
    return block.get("thinking", ""), block.get("signature")
