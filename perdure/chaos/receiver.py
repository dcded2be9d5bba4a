"""The outside world of a chaos trial: a model, a bank that honours idempotency keys, and a mailer that does not."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from perdure.graph.values import Json

MODEL, BANK, MAIL = "/v1/chat/completions", "/pay", "/mail"
SHOP_KEY = "chaos-shop-key"
ASKED_AMOUNT = 50
TOKENS = {"prompt_tokens": 100, "completion_tokens": 20}


@dataclass(frozen=True)
class Receipt:
    body: Json
    key: str | None
    at: float


class Receiver(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, on_request: Callable[[str], None]) -> None:
        """`on_request` is called with the path after a request has taken effect, and before it is answered."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.on_request = on_request
        self.receipts: defaultdict[tuple[str, str], list[Receipt]] = defaultdict(list)
        """By path and order."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: object, client_address: object) -> None:
        """Callers die in mid-request here all the time."""


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == BANK and self.headers["Authorization"] != f"Bearer {SHOP_KEY}":
            self.send_error(401)
            return
        order = body["messages"][-1]["content"] if self.path == MODEL else body["order"]
        self.server.receipts[self.path, order].append(Receipt(body, self.headers["Idempotency-Key"], time.time()))
        self.server.on_request(self.path)
        time.sleep(0.05)
        if self.path == MODEL:
            message = {"role": "assistant", "content": json.dumps({"order": order, "amount": ASKED_AMOUNT})}
            body = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": TOKENS}
        content = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: object) -> None:
        pass
