import json
import socket
import threading

import pytest
import uvicorn

from tests.support.stack import eventually
from tests.tools.server import shop


class Hosted:
    """An SDK server on loopback, behind a gateway that notes each message and can answer in its place."""

    def __init__(self, server, **options):
        self.seen, self.faults, self._app = [], {}, server.streamable_http_app(**options)
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        config = uvicorn.Config(self._serve, interface="asgi3", log_config=None, timeout_graceful_shutdown=0.1)
        self._server = uvicorn.Server(config)
        threading.Thread(target=self._server.run, args=([listener],), daemon=True).start()
        eventually(lambda: self._server.started)

    def sent(self, method):
        return [headers for name, headers in self.seen if name == method]

    def close(self):
        self._server.should_exit = True

    async def _serve(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        method = json.loads(b"".join(part["body"] for part in parts) or "{}").get("method", scope["method"])
        self.seen.append((method, {name.decode(): value.decode() for name, value in scope["headers"]}))

        async def replay():
            return parts.pop(0) if parts else await receive()

        fault = self.faults.get(method) or self.faults.get("*")
        if (fault := (fault.pop(0) if fault else None) if isinstance(fault, list) else fault) is None:
            return await self._app(scope, replay, send)
        if fault == "hang":
            return await receive()
        status, headers = (200, {"content-type": "text/event-stream"}) if fault == "drop" else fault
        await send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [(k.encode(), v.encode()) for k, v in headers.items()],
            }
        )
        return await send({"type": "http.response.body", "body": b""})


@pytest.fixture
def host():
    servers = []

    def start(server=None, *, legacy=False, **options):
        servers.append(Hosted(server or shop(), **options))
        if legacy:  # Servers of before 2026 know no discovery, and the client falls back to a session.
            servers[-1].faults["server/discover"] = (400, {})
        return servers[-1]

    yield start
    for server in servers:
        server.close()
