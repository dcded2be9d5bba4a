"""HTTP for blocks. Each connection goes to an address that was checked after its name was resolved, so neither a
redirect nor a name that resolves differently the second time can lead to a private one."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property

import httpcore2
import httpx2

from perdure.blocks.addresses import may_reach
from perdure.blocks.failures import BlockError, TryAgain, Uncertain

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
MAX_RESPONSE_BYTES = 64_000_000
CONNECT_SECONDS = 10
MAX_RETRY_AFTER = 3600

Resolver = Callable[[str, int], Awaitable[list[str]]]


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@dataclass
class Traffic:
    """What one attempt has put on the wire."""

    fresh: bool = False
    """Use new connections: on a kept one that has gone stale, a failure would not tell whether the request arrived."""
    changes: int = 0
    """Requests that may have changed something: those of an unsafe method that were not refused."""


def port_of(url: httpx2.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


class Network:
    def __init__(self, allowed: Iterable[str] = (), resolver: Resolver = resolve) -> None:
        self._allowed, self._resolver = tuple(allowed), resolver
        self._pools: dict[tuple[tuple[str, ...], bool], _Pool] = {}

    def client(self, traffic: Traffic, trusted: str | None = None) -> httpx2.AsyncClient:
        """A client for one attempt: it shares connections, but no cookies."""
        return httpx2.AsyncClient(
            transport=self.transport(traffic, trusted), timeout=None, trust_env=False, headers={"User-Agent": "perdure"}
        )

    def transport(self, traffic: Traffic, trusted: str | None = None) -> httpx2.AsyncBaseTransport:
        """`trusted` is a URL that an owner gave, and that may be private."""
        allowed = self._allowed
        if trusted:
            url = httpx2.URL(trusted)
            allowed += (f"[{url.raw_host.decode()}]:{port_of(url)}",)
        key = (allowed, traffic.fresh)
        if key not in self._pools:
            self._pools[key] = _Pool(_Guard(allowed, self._resolver), self._tls, keep=not traffic.fresh)
        return _Watched(self._pools[key], traffic)

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx2.create_ssl_context()


class _Guard(httpcore2.AsyncNetworkBackend):
    def __init__(self, allowed: tuple[str, ...], resolver: Resolver) -> None:
        self._allowed, self._resolver = allowed, resolver
        self._sockets = httpcore2.AnyIOBackend()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore2.SOCKET_OPTION] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        try:
            found = await self._resolver(host, port)
        except (OSError, UnicodeError) as error:
            raise httpcore2.ConnectError(f"the name does not resolve ({error})") from None
        failure: Exception = BlockError(
            f"{host} is a private or local address, which blocks may not reach. To allow it, add it to "
            "PERDURE_ALLOW_HOSTS and run `perdure up`.",
            code="address-refused",
        )
        for address in found:
            if may_reach(self._allowed, host, address, port):
                try:
                    return await self._sockets.connect_tcp(address, port, CONNECT_SECONDS, None, socket_options)
                except (httpcore2.ConnectError, httpcore2.ConnectTimeout) as error:
                    failure = error
        raise failure


class _Pool(httpx2.AsyncHTTPTransport):
    def __init__(self, guard: _Guard, tls: ssl.SSLContext, *, keep: bool) -> None:
        # The base class offers no way to choose the network backend, and its constructor only builds this pool.
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=tls,
            max_connections=None,
            max_keepalive_connections=50 if keep else 0,
            keepalive_expiry=4,
            network_backend=guard,
        )


class _Watched(httpx2.AsyncBaseTransport):
    def __init__(self, pool: _Pool, traffic: Traffic) -> None:
        self._pool, self._traffic = pool, traffic

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        unsafe = request.method not in SAFE_METHODS
        self._traffic.changes += unsafe
        try:
            response = await self._pool.handle_async_request(request)
        except (BlockError, *_NOT_SENT):
            self._traffic.changes -= unsafe
            raise
        if response.status_code in (307, 308) or response.is_client_error:
            self._traffic.changes -= unsafe
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Limited(response.stream)
        return response


class _Limited(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        return within_limit(aiter(self._stream))

    async def aclose(self) -> None:
        await self._stream.aclose()


async def within_limit(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
            raise BlockError(f"The response is larger than {MAX_RESPONSE_BYTES // 10**6} MB.", code="too-large")
        yield chunk


_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.UnsupportedProtocol)


def failure_of(error: httpx2.HTTPError) -> BlockError:
    """Sorts an HTTP error by what it tells about the effect."""
    if isinstance(error, httpx2.HTTPStatusError):
        body = error.response.text if error.response.is_closed and hasattr(error.response, "_content") else ""
        return status_failure(error.response, body)
    try:
        target = _place(error.request.url)
    except RuntimeError:
        target = "the server"
    reason = str(error) or type(error).__name__
    if isinstance(error, httpx2.UnsupportedProtocol):
        return BlockError(f"Only http and https can be requested: {reason}", code="invalid-input")
    if isinstance(error, _NOT_SENT):
        return TryAgain(f"Could not connect to {target}: {reason}.", code="connection-failed")
    return Uncertain(f"The request to {target} broke off: {reason.rstrip('.')}.", code="connection-lost")


def status_failure(response: httpx2.Response, body: str) -> BlockError:
    status = response.status_code
    message = f"{response.request.method} {_place(response.request.url)} answered {status}: {body}".rstrip(": ")
    if status == 429:
        return TryAgain(message, code="http-429", after=_retry_after(response))
    if status >= 500:
        return Uncertain(message, code=f"http-{status}", after=_retry_after(response))
    return BlockError(message, code=f"http-{status}")


def _place(url: httpx2.URL) -> str:
    """Without the query and the user, where keys are often put. A path is not cut, as that could cut a secret."""
    return f"{url.scheme}://{url.netloc.decode()}{url.path if len(url.path) <= 200 else '/…'}"


def _retry_after(response: httpx2.Response) -> float | None:
    text = response.headers.get("Retry-After", "")
    try:
        seconds = (
            float(text) if text[:1].isdigit() else (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
        )
    except (ValueError, TypeError):
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER)
