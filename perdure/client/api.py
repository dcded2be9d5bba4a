"""Calls the API, riding out a restart of the server and a tier's rate limit: every call made here can be repeated."""

import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx2

from perdure.errors import PerdureError, Problem, TooMany, Unavailable
from perdure.graph.values import Json

PATIENCE = 30

_PASSING = (httpx2.TransportError, Unavailable, TooMany)


def segment(name: str) -> str:
    return quote(name, safe="", errors="replace").replace(".", "%2E")


class Api:
    def __init__(self, url: str, key: str, patience: float = PATIENCE) -> None:
        self.url, self._patience = url.rstrip("/"), patience
        local = httpx2.URL(url).host in ("127.0.0.1", "localhost", "::1")
        self._http = httpx2.Client(
            base_url=f"{self.url}/api/v1",
            headers={"Authorization": f"Bearer {key}"},
            timeout=httpx2.Timeout(120, connect=5),
            trust_env=not local,
            verify=url.startswith("https"),  # Loading certificates takes a tenth of a second.
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **query: Any) -> Json:
        return self.send("GET", path, query=query)

    def post(self, path: str, body: Json = None) -> Json:
        return self.send("POST", path, body)

    def items(self, path: str, **query: Any) -> Iterator[Json]:
        """Every item of a list, page after page."""
        while True:
            page = self.get(path, **query)
            yield from page["items"]
            if not (cursor := page["next_cursor"]):
                return
            query["cursor"] = cursor

    def send(self, method: str, path: str, body: Json = None, query: dict[str, Any] | None = None) -> Json:
        """`body` is sent as JSON, unless it is the bytes of a file."""
        headers = {"Accept": "application/json", "Content-Type": "application/json", "Idempotency-Key": str(uuid4())}
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        params = {name: value for name, value in (query or {}).items() if value is not None}
        deadline = None
        while True:
            try:
                response = self._http.request(method, path, content=content, params=params, headers=headers)
                return self._result(response)
            except _PASSING as error:
                deadline = self._pause(error, deadline)

    def download(self, path: str, **query: Any) -> Iterator[bytes]:
        """Not repeated, since part of it may have been used."""
        try:
            with self._http.stream("GET", path, params={k: v for k, v in query.items() if v is not None}) as response:
                if response.is_error:
                    response.read()
                    self._result(response)
                yield from response.iter_bytes()
        except httpx2.TransportError as error:
            raise Unavailable(f"The download from {self.url} broke off: {error}. Try again.") from None

    def events(self, run: str, after: int = 0) -> Iterator[Json]:
        """A run's events until it ends, with None after each quiet second."""
        deadline = None
        while True:
            try:
                with self._http.stream("GET", f"/runs/{run}/events", params={"after": after}) as response:
                    if response.is_error:
                        response.read()
                        self._result(response)
                    for line in _lines(response):
                        deadline = None
                        if line.startswith(b"data:"):
                            after = (event := json.loads(line[5:]))["id"]
                            yield event
                        elif line.startswith(b":"):
                            yield None
                if (
                    self.get(f"/runs/{run}")["finished_at"]
                    and not self.get(f"/runs/{run}/events", after=after)["items"]
                ):
                    return
                time.sleep(0.2)
            except _PASSING as error:
                deadline = self._pause(error, deadline)

    def _pause(self, error: Exception, deadline: float | None) -> float | None:
        if isinstance(error, TooMany):
            time.sleep(error.after)
            return deadline
        deadline = deadline or time.monotonic() + self._patience
        if time.monotonic() >= deadline or isinstance(error, httpx2.UnsupportedProtocol | httpx2.LocalProtocolError):
            if isinstance(error, Unavailable):
                raise error
            reason = "the address or key is malformed" if isinstance(error, httpx2.LocalProtocolError) else error
            raise Unavailable(f"Perdure at {self.url} cannot be reached: {reason}.") from None
        time.sleep(0.25)
        return deadline

    def _result(self, response: httpx2.Response) -> Json:
        try:
            body: Json = response.json() if response.content else None
            if response.is_success:
                return body
            error = PerdureError(
                body["message"], code=body["code"], problems=[_problem(p) for p in body.get("problems", ())]
            )
        except (ValueError, TypeError, KeyError):
            error = PerdureError(
                f"{self.url} answered {response.status_code}, and not as Perdure does. Check PERDURE_URL."
            )
        if response.status_code in (502, 503, 504):
            raise Unavailable(error.message, code=error.code)
        if error.code == "rate-limited" and (after := response.headers.get("Retry-After", "")).isdecimal():
            raise TooMany(error.message, after=min(int(after), 60))
        error.status = response.status_code
        raise error


def _problem(found: dict[str, Json]) -> Problem:
    return Problem(**{name: found[name] for name in Problem.__slots__ if name in found})


def _lines(response: httpx2.Response) -> Iterator[bytes]:
    """Split at line feeds alone: JSON may hold other characters that count as line ends in text."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
