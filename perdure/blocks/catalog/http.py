"""The general HTTP block."""

import asyncio
import base64
import json
import re
from contextlib import aclosing
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote, urlencode

import httpx2
from pydantic import AfterValidator, BeforeValidator, Field

from perdure.blocks.addresses import covered
from perdure.blocks.block import NOT_FOR_MODELS, Block, BlockInput, BlockOutput, Effect, Outputs
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.blocks.network import SAFE_METHODS, port_of, status_failure, within_limit
from perdure.blocks.providers import Credential, Kind, Provider
from perdure.graph.explain import mistake
from perdure.graph.values import Json, flaw, shown

MAX_REDIRECTS = 10
HEADER_NAME = r"[A-Za-z0-9_!#$%&'*+.^`|~-]+"

any_service = Provider("http", needs=frozenset(["secret", "hosts"]), kinds=get_args(Kind), only_if_named=True)

_Scalar = str | int | float | bool
_FOR_ANY_HOST = {"host", "accept", "accept-encoding", "user-agent", "content-type", "content-length", "idempotency-key"}


def web_url(text: str) -> str:
    try:
        url = httpx2.URL(text)
        usable = url.scheme in ("http", "https") and url.host and " " not in url.host and 0 < port_of(url) < 65536
    except (httpx2.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise mistake(f"{shown(text)} is not a web address.", "Start it with https:// or http://, then a host.")
    return text


def _header_text(headers: dict[str, _Scalar]) -> dict[str, _Scalar]:
    for name, value in headers.items():
        if not re.fullmatch(HEADER_NAME, name):
            raise mistake(f"{shown(name)} cannot be the name of a header.", "Use letters, digits and hyphens.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise mistake(f'The header "{name}" follows from the body.', "Remove it.")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", str(value)):
            raise mistake(f'The header "{name}" holds a line break or control character.', "Send it in the body.")
    return headers


class Request(Block, id="http.request", effect="repeatable", provider=any_service, sensitive=True):
    """Call a web address. A status of 400 or more fails the step.

    GET, HEAD and OPTIONS are retried freely. Any other method is sent at most once, unless `idempotent` is set.
    """

    class Input(BlockInput):
        method: Annotated[
            Literal["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"],
            BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
        ] = "GET"
        url: Annotated[str, AfterValidator(web_url), Field(json_schema_extra={"format": "uri"})]
        query: dict[str, _Scalar | list[_Scalar] | None] = Field(
            default={}, description="Added to the URL's own query. A list repeats its key; null leaves it out."
        )
        headers: Annotated[dict[str, _Scalar], AfterValidator(_header_text)] = {}
        body: Any = Field(
            default=None, description="Text is sent as it is, anything else as JSON, or as a form if `headers` say so."
        )
        idempotent: bool = Field(
            default=False,
            description="Send `Idempotency-Key` and allow retries. Set it only if the server honours it.",
            json_schema_extra={NOT_FOR_MODELS: True},
        )

    class Output(BlockOutput):
        status: int = Field(examples=[200])
        headers: dict[str, str] = Field(
            description="With their names in lower case.", json_schema_extra={NOT_FOR_MODELS: True}
        )
        body: Any = Field(description="Parsed if it is JSON, otherwise text; `{name, base64}` if it is not text.")

    def effect_of(self, args: Input) -> Effect:
        return "repeatable" if args.method in SAFE_METHODS or args.idempotent else "once"

    async def run(self, args: Input, ctx: Context) -> Outputs:
        request = _request(args, ctx)
        for _ in range(MAX_REDIRECTS + 1):
            async with aclosing(await ctx.http.send(request, stream=True)) as response:
                if response.next_request is None:
                    content = b"".join([chunk async for chunk in within_limit(response.aiter_bytes())])
                    break
            request = _redirected(request, response.next_request, ctx.credential)
        else:
            raise BlockError(f"The server redirected more than {MAX_REDIRECTS} times.", code="too-many-redirects")
        if response.is_error:
            raise status_failure(response, content[:100_000].decode(errors="replace"))
        yield "status", response.status_code
        yield "headers", dict(response.headers)
        yield (
            "body",
            await asyncio.to_thread(_body, response, content) if len(content) > 10**6 else _body(response, content),
        )


def _request(args: Request.Input, ctx: Context) -> httpx2.Request:
    url = httpx2.URL(args.url)
    if query := _form(args.query):
        url = url.copy_with(query=b"&".join(filter(None, (url.query, query))))
    headers = httpx2.Headers(
        [(name.encode(), _text(value).strip(" \t").encode()) for name, value in args.headers.items()]
    )
    if args.idempotent:
        headers.setdefault("Idempotency-Key", ctx.idempotency_key)
    if credential := ctx.credential:
        if not covered(credential.hosts, url.raw_host.decode(), port_of(url)):
            message = f'The credential "{credential.name}" is for {", ".join(credential.hosts)}, not for {url.host}.'
            raise BlockError(message, code="credential-host")
        if headers.get("Host", url.netloc.decode()).lower() != url.netloc.decode():
            raise BlockError('With a credential, the header "Host" must be that of the URL.', code="credential-host")
        headers.update(_proof(credential))
    content = None
    if isinstance(args.body, str):
        content = args.body.encode()
        headers.setdefault("Content-Type", "text/plain; charset=utf-8")
    elif isinstance(args.body, dict) and "x-www-form-urlencoded" in headers.get("Content-Type", ""):
        content = _form(args.body)
    elif args.body is not None:
        content = json.dumps(args.body, ensure_ascii=False).encode()
        headers.setdefault("Content-Type", "application/json")
    return ctx.http.build_request(args.method, url, headers=headers, content=content)


def _proof(credential: Credential) -> httpx2.Headers:
    if credential.password:
        pair = base64.b64encode(f"{credential.username}:{credential.password}".encode()).decode()
        return httpx2.Headers({"Authorization": f"Basic {pair}"})
    return httpx2.Headers(credential.headers or {"Authorization": f"Bearer {credential.api_key}"})


def _redirected(sent: httpx2.Request, following: httpx2.Request, credential: Credential | None) -> httpx2.Request:
    """A credential follows no redirect, and the graph's own headers do not leave their host."""
    secret = _proof(credential) if credential else ()
    for name in list(following.headers):
        if name in secret or (following.url.netloc != sent.url.netloc and name not in _FOR_ANY_HOST):
            del following.headers[name]
    return following


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _form(fields: dict[str, Json]) -> bytes:
    pairs = [
        (key, _text(item))
        for key, value in fields.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return urlencode(pairs, quote_via=quote).encode()


def _body(response: httpx2.Response, content: bytes) -> Json:
    """Bytes that are not text in the declared encoding come whole, as a file input is written."""
    try:
        text = content.decode(response.encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        return {"name": response.url.path.rpartition("/")[2], "base64": base64.b64encode(content).decode()}
    return _parsed(text) if "json" in response.headers.get("Content-Type", "").lower() else text


def _parsed(text: str) -> Json:
    """The request has had its effect, so a body that is not the JSON it claims to be is passed on as text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if flaw(value) else value
