"""Sorts what providers say went wrong, so that nothing is retried that cannot succeed."""

import json
import re

import httpx2

from perdure.blocks.failures import BlockError, TryAgain, Uncertain
from perdure.blocks.network import MAX_RETRY_AFTER, status_failure
from perdure.graph.values import Json

_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|string_above_max_length|(prompt|input) is too long"
    r"|maximum (context|prompt|model) length|exceeds? (the )?(available |model's )?context (size|window|limit|length)"
    r"|reduce the length of the messages|input token count.{0,40}exceeds|request too large for",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit_reached|not_active)|credit balance is too low|spend_limit"
)
_REFUSED = re.compile(r'"(\w*content_policy_violation|content_filter|moderation_blocked|invalid_prompt|\w+_policy)"')
_STATUSES = {
    r"rate_limit": 429,
    r"overloaded": 529,
    r"authentication|invalid_api_key": 401,
    r"permission": 403,
    r"not_found": 404,
    r"invalid|image|violation|mismatch": 400,
}


def of_response(response: httpx2.Response) -> BlockError:
    failure, status = status_failure(response, response.text), response.status_code
    if lasting := _lasting(failure.message, response.text, status):
        return lasting
    if status in (408, 409):  # Both SDKs take these for a time-out and a lock.
        failure = TryAgain(failure.message, code=failure.code)
    if isinstance(failure, TryAgain):
        if response.headers.get("x-should-retry") == "false":
            return BlockError(failure.message, code=failure.code)
        if re.fullmatch(r"\d{1,12}(\.\d+)?", milliseconds := response.headers.get("retry-after-ms", "")):
            failure.after = min(float(milliseconds) / 1000, MAX_RETRY_AFTER)
    return failure


def of_error(error: Json) -> BlockError:
    """For an error inside a reply. It is given the status that it would have had on its own."""
    text, fields = json.dumps(error), error if isinstance(error, dict) else {}
    kind, message = f"{fields.get('code')} {fields.get('type')}", f"The model's server reported an error: {text}"
    status = next((status for words, status in _STATUSES.items() if re.search(words, kind)), 500)
    status = int(kind[:3]) if re.match(r"[45]\d\d ", kind) else status
    sort = Uncertain if status >= 500 else TryAgain if status in (408, 429) else BlockError
    return _lasting(message, text, status) or sort(message, code=f"http-{status}")


def _lasting(message: str, text: str, status: int) -> BlockError | None:
    if status == 402 or _NO_QUOTA.search(text):
        return BlockError(f"The account at the provider has no credit left. {message}", code="quota-exhausted")
    if status == 413 or _TOO_LONG.search(text):
        return BlockError(f"The request is too long for the model. Shorten it. {message}", code="context-too-long")
    if status < 500 and _REFUSED.search(text):
        return BlockError(f"The model refused. {message}", code="model-refused")
    return None
