"""The Messages protocol, through the anthropic SDK."""

from typing import Any

import anthropic
import anthropic.resources.messages  # The SDK would load this on first use, on the event loop.
import httpx2

from perdure.graph.values import Json
from perdure.llm.exchange import Endpoint, Reply, Request, UnreadableReply, usage

StatusError = anthropic.APIStatusError
ConnectionFailure = anthropic.APIConnectionError

_A_DAY = 86_400  # The step's own time-out governs; with none of its own, the SDK refuses a large max_tokens.


async def send(request: Request, endpoint: Endpoint, http: httpx2.AsyncClient) -> Reply:
    client = anthropic.AsyncAnthropic(
        api_key=endpoint.api_key, base_url=endpoint.base_url, max_retries=0, timeout=_A_DAY, http_client=http
    )
    system = request.system
    options: dict[str, Any] = {}
    if request.schema is not None:
        if (schema := _enforceable(request.schema)) is not None:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        else:
            system = request.system_with_schema()
    if system:
        options["system"] = system
    try:
        message = await client.messages.create(
            model=request.name,
            max_tokens=request.max_tokens,
            messages=[{"role": "user", "content": request.prompt}],
            **options,
        )
        text = "".join(part.text for part in message.content if part.type == "text")
        counted = None
        if (used := message.usage) and isinstance(used.input_tokens, int):
            cached = used.cache_read_input_tokens or 0
            total = used.input_tokens + cached + (used.cache_creation_input_tokens or 0)
            counted = usage(total, used.output_tokens, cached)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableReply from error
    if message.stop_reason in ("max_tokens", "model_context_window_exceeded"):
        return Reply(text, "cut-off", counted)
    return Reply(text, "refused" if message.stop_reason == "refusal" else "done", counted)


def _enforceable(schema: Json) -> Json:
    """The schema as the API takes it, or None if that form would forbid what the schema allows."""
    try:
        return None if _has_open_object(schema) else anthropic.transform_schema(schema)
    except (ValueError, AssertionError, AttributeError, TypeError):
        return None


def _has_open_object(schema: Json) -> bool:
    if isinstance(schema, list):
        return any(map(_has_open_object, schema))
    if not isinstance(schema, dict):
        return False
    return (schema.get("type") == "object" and "properties" not in schema) or _has_open_object(list(schema.values()))
