"""The Chat Completions protocol, through the openai SDK."""

from typing import Any

import httpx2
import openai
import openai.resources.chat  # The SDK would load this on first use, on the event loop.

from perdure.graph.values import Json
from perdure.llm.exchange import Endpoint, Reply, Request, UnreadableReply, usage

StatusError = openai.APIStatusError
ConnectionFailure = openai.APIConnectionError


async def send(request: Request, endpoint: Endpoint, http: httpx2.AsyncClient) -> Reply:
    client = openai.AsyncOpenAI(
        api_key=endpoint.api_key or "none", base_url=endpoint.base_url, max_retries=0, timeout=None, http_client=http
    )
    native = request.model.startswith("openai/")
    system = request.system
    options: dict[str, Any] = {"max_completion_tokens" if native else "max_tokens": request.max_tokens}
    if request.schema is not None:
        shape = {"name": "result", "schema": request.schema, "strict": _is_strict(request.schema)}
        options["response_format"] = {"type": "json_schema", "json_schema": shape}
        if not native:  # Many other servers ignore the format, or enforce it without showing it to the model.
            system = request.system_with_schema()
    messages: list[Any] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": request.prompt})
    try:
        completion = await client.chat.completions.create(model=request.name, messages=messages, **options)
        choice, used = completion.choices[0], completion.usage
        cached = used and used.prompt_tokens_details and used.prompt_tokens_details.cached_tokens
        counted = used and usage(used.prompt_tokens, used.completion_tokens, cached)
        if choice.message.refusal or choice.finish_reason == "content_filter":
            return Reply(str(choice.message.refusal or ""), "refused", counted)
        return Reply(
            "" + (choice.message.content or ""), "cut-off" if choice.finish_reason == "length" else "done", counted
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableReply from error


def _is_strict(schema: Json) -> bool:
    """Strict mode refuses a schema unless it is closed and fully typed, so ask for it only then."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYS:
        return False
    if schema.get("type") == "object":
        fields = schema.get("properties", {})
        closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(fields)
        return closed and all(map(_is_strict, fields.values()))
    return _is_strict(schema.get("items")) if schema.get("type") == "array" else isinstance(schema.get("type"), str)


_STRICT_KEYS = {"type", "description", "title", "enum", "properties", "required", "additionalProperties", "items"}
