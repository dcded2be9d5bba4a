"""Removes a credential's secret from what a step gives back, since the other side may echo it."""

import base64
import json
import re
from urllib.parse import quote, quote_plus

from perdure.graph.values import Json

HIDDEN = "[secret]"
MIN_LENGTH = 6
"""Anything shorter is a placeholder such as "none", and removing it would damage ordinary text."""


class Redactor:
    def __init__(self, *secrets: str) -> None:
        forms = {form for secret in secrets if len(secret) >= MIN_LENGTH for form in _forms(secret)}
        self._pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True)))) if forms else None

    def __call__(self, value: Json) -> Json:
        if self._pattern is None:
            return value
        if isinstance(value, str):
            return self._pattern.sub(HIDDEN, value)
        if isinstance(value, list):
            return [self(item) for item in value]
        return {self(key): self(item) for key, item in value.items()} if isinstance(value, dict) else value


def _forms(secret: str) -> set[str]:
    escaped = json.dumps(secret)[1:-1]
    encoded = {base64.b64encode(text.encode()).decode().rstrip("=") for text in (secret, f"Bearer {secret}")}
    return {
        secret,
        quote(secret),
        quote(secret, safe=""),
        quote_plus(secret),
        escaped,
        escaped.replace("/", "\\/"),
        *encoded,
    }
