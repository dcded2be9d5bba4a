"""A third party on loopback: it answers as a test scripts it, and remembers what it was sent."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    connection: socket.socket

    @property
    def json(self):
        return json.loads(self.body)

    def hung_up(self):
        try:
            return self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
        except BlockingIOError:
            return False
        except OSError:
            return True


@dataclass
class Reply:
    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


DROP = Reply(0)
"""Closes the connection without an answer."""


class Held:
    """A reply that is not sent until the test lets it go."""

    def __init__(self, reply=None):
        self.reply, self._released = reply, threading.Event()

    def release(self):
        self._released.set()

    def __call__(self, call):
        self._released.wait(120)
        return self.reply(call) if callable(self.reply) else self.reply


def completion(content, *, tokens=(100, 20), finish="stop", refusal=None):
    text = content if isinstance(content, str | None) else json.dumps(content)
    message = {"role": "assistant", "content": text, "refusal": refusal}
    usage = tokens and {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": choices, "usage": usage}


def message(text, *, tokens=(100, 20), stop="end_turn"):
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
    content = [{"type": "text", "text": text}]
    return {"id": "m", "type": "message", "role": "assistant", "content": content, "stop_reason": stop, "usage": usage}


class StandIn:
    def __init__(self, host="127.0.0.1"):
        self._scripts, self._calls, self._lock = {}, [], threading.Lock()
        self._server = _Server((host, 0), _Handler)
        self._server.standin = self
        self.port = self._server.server_port
        self.url = f"http://{host}:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def on(self, path, *replies):
        """Each reply is a Reply, a JSON body, or a function of the call that gives one. The last one repeats."""
        self._scripts[path] = list(replies)
        return self.url + path

    def calls(self, path=None):
        return [call for call in self._calls if path in (None, call.path)]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, call):
        with self._lock:
            self._calls.append(call)
            script = self._scripts.get(call.path, [Reply(404)])
            reply = script.pop(0) if len(script) > 1 else script[0]
        reply = reply(call) if callable(reply) else reply
        return reply if isinstance(reply, Reply) else Reply(200, reply)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = parse_qs(url.query, keep_blank_values=True)
        reply = self.server.standin.answer(Call(self.command, url.path, query, headers, body, self.connection))
        if reply.status == DROP.status:
            return
        raw = isinstance(reply.body, bytes)
        content = reply.body if raw else json.dumps(reply.body).encode()
        headers = {"Content-Type": "text/plain" if raw else "application/json", "Content-Length": len(content)}
        with suppress(OSError):
            self.send_response(reply.status)
            for name, value in (headers | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
