"""Removes a credential's secret from what a step gives back, since the other side may echo it."""

import base64
import html
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from perdure.blocks.providers import Credential
from perdure.graph.values import Json

HIDDEN = "[secret]"
MIN_LENGTH = 6
"""Anything shorter is a placeholder such as "none", and removing it would damage ordinary text."""

_SCHEME = re.compile(r"[A-Za-z-]+ +(?=\S+$)")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def secrets_of(credential: Credential) -> Iterator[str]:
    yield credential.api_key
    if credential.password:
        yield from (credential.password, f"{credential.username}:{credential.password}")
    for value in credential.headers.values():
        yield from (value, _SCHEME.sub("", value, count=1))
    for value in credential.env.values():
        yield from (value, _SCHEME.sub("", value, count=1), *_URL_PASSWORD.findall(value))


class Redactor:
    def __init__(self, *secrets: str) -> None:
        forms = {form.lower() for secret in secrets if len(secret) >= MIN_LENGTH for form in _forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)

    def __call__(self, value: Json) -> Json:
        if not self._forms:
            return value
        if isinstance(value, str):
            lower = value.lower()
            found = [re.escape(form) for form in self._forms if form in lower]
            return re.sub("|".join(found), HIDDEN, value, flags=re.IGNORECASE) if found else value
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return HIDDEN if type(value) is int and str(value) in self._forms else value

    def settled(self, text: str) -> int:
        """How much of a redacted text that is still growing cannot turn out to begin a secret."""
        starts = range(max(len(text) - len(self._forms[0]), 0), len(text)) if self._forms else ()
        return next((at for at in starts if any(f.startswith(text[at:].lower()) for f in self._forms)), len(text))


def _forms(secret: str) -> Iterator[str]:
    """The ways in which servers write back what they were sent. Case is ignored."""
    yield from (secret, quote(secret), quote(secret, safe=""), quote_plus(secret), repr(secret)[1:-1])
    yield from (html.escape(secret), html.escape(secret, quote=False), html.escape(secret).replace("#x27", "#39"))
    for escaped in (json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]):
        yield from (escaped, escaped.replace("/", "\\/"), re.sub("[<>&]", lambda c: f"\\u{ord(c[0]):04x}", escaped))
    data = secret.encode()
    yield data.hex()
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(data).decode().rstrip("=")
        for before in range(3):  # Within a longer text: the characters that depend on the secret's bytes alone.
            yield encode(bytes(before) + data).decode()[(before * 8 + 5) // 6 : (before + len(data)) * 8 // 6]
