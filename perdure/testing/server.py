"""The server. A request that a provider would refuse is refused, and uses up nothing of the script."""

import json
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Self

from pydantic_core import from_json

from perdure.graph.values import Json
from perdure.llm.exchange import Message, ToolCall
from perdure.testing import media, replies, rules
from perdure.testing.requests import READERS
from perdure.testing.script import Answer, Failure, Received, Refusal, Scripted

_PROTOCOLS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "/embeddings": "embeddings",
    "/images/generations": "images",
}


@dataclass
class _Stream:
    events: list[Json]
    pause: float
    broken: bool


class ModelServer:
    """A model provider on loopback. Its `url` is the `base_url` of a credential of any provider.

    `api_key` is the only key that it takes; by default it takes any, and with "" it needs none. `unsupported` names
    more parameters to refuse, by model. Without `keep`, `requests` stays empty.
    """

    def __init__(
        self,
        *,
        api_key: str | None = None,
        context_window: int | None = None,
        unsupported: Mapping[str, Iterable[str]] | None = None,
        keep: bool = True,
        port: int = 0,
    ) -> None:
        self.api_key, self.context_window, self.keep = api_key, context_window, keep
        self.unsupported = dict(unsupported or {})
        self.requests: list[Received] = []
        self.count = 0
        """How many requests have come, kept or not."""
        self.busy_seconds = 0.0
        """The time from having each request to having its reply ready, the script's functions included."""
        self._script: list[Scripted] = ["OK"]
        self._thought: dict[str, str] = {}
        self._numbers, self._lock = count(1), threading.Lock()
        self._server = _Server(self, port)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, first: Scripted, /, *others: Scripted) -> None:
        """Sets the replies to the next requests. The last one repeats."""
        with self._lock:
            self._script = [first, *others]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, request: Received) -> Json:
        """A Failure, a stream, a body, or None to hang up."""
        began = time.perf_counter()
        try:
            refusal = self._admit(request)
            with self._lock:
                request.refusal = refusal.message if refusal else None
                self.count += 1
                self.requests += [request] * self.keep
                reply = refusal or (self._script.pop(0) if len(self._script) > 1 else self._script[0])
            reply = reply(request) if callable(reply) else reply
            if isinstance(reply, Failure):
                return reply
            return self._answer(request, Answer(reply) if isinstance(reply, str) else reply)
        except Exception as error:  # A 400 is not retried, so the test fails at once, and says why.
            return Failure(400, f"The script raised {error!r}")
        finally:
            with self._lock:
                self.busy_seconds += time.perf_counter() - began

    def _admit(self, request: Received) -> Failure | None:
        key = (
            request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer").strip()
        )
        try:
            if request.protocol not in _PROTOCOLS.values():
                raise Refusal("There is no such route.", status=404)
            request.body = from_json(request.raw, allow_inf_nan=False, cache_strings="keys")
            if self.api_key != "" and (not key or self.api_key not in (None, key)):
                raise Refusal("The API key is missing or incorrect.", "invalid_api_key", 401)
            rules.check_parameters(request, self.unsupported)
            if request.protocol not in READERS:
                request.messages = [Message("user", text) for text in media.texts_of(request)]
                return None
            READERS[request.protocol](request)
            rules.check_history(request)
            rules.check_thinking(request, self._thought)
            if self.context_window:
                rules.check_length(request, self.context_window)
        except Refusal as refusal:
            return refusal.failure
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            return Failure(400, f"The request is not well formed: {error!r}")
        return None

    def _answer(self, request: Received, answer: Answer) -> Json:
        if request.protocol not in READERS:
            return getattr(media, request.protocol)(request, answer)
        number = next(self._numbers)
        calls = [
            ToolCall(f"call_{number}_{index}", name, given if isinstance(given, str) else json.dumps(given))
            for index, (name, given) in enumerate(answer.calls)
        ]
        self._thought.update({call.id: request.model for call in calls if answer.thinking})
        signature = rules.signature(request, answer.thinking, len(request.messages)) if answer.thinking else ""
        body, events, end = getattr(replies.Turn(request, answer, number, calls, signature), request.protocol)()
        broken = answer.ending == "broken"
        if not request.body.get("stream"):
            return answer.error or (None if broken else body)
        end = [replies.error_event(answer.error, request.protocol)] if answer.error else [] if broken else end
        return _Stream(events + end, answer.pause, broken)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False

    def __init__(self, owner: ModelServer, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.owner, self.connections = owner, set[socket.socket]()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if len(raw := self.rfile.read(length)) < length:
            self.close_connection = True
            return
        path = self.path.partition("?")[0]
        protocol = next((name for end, name in _PROTOCOLS.items() if path.endswith(end)), path)
        request = Received(protocol, {name.lower(): value for name, value in self.headers.items()}, raw, {})
        try:
            match reply := self.server.owner._serve(request):
                case None:
                    self.close_connection = True
                case Failure():
                    self._send(reply.status, replies.error_body(reply, protocol), reply.headers)
                case _Stream():
                    self._stream(reply)
                case _:
                    self._send(200, reply, {})
        except OSError:
            request.abandoned = self.close_connection = True

    def _begin(self, status: int, headers: Mapping[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status: int, body: Json, headers: Mapping[str, str]) -> None:
        content = json.dumps(body).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": len(content), **headers})
        self.wfile.write(content)

    def _stream(self, stream: _Stream) -> None:
        self._begin(200, {"Content-Type": "text/event-stream; charset=utf-8", "Transfer-Encoding": "chunked"})
        pieces = [replies.encoded(event) for event in stream.events]
        for piece in pieces if stream.pause else [b"".join(pieces)]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            time.sleep(stream.pause)
        if stream.broken:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass
