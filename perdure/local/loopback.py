"""HTTP calls to our own processes. No proxy is used, and nothing is sent unless that process holds the port."""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import psutil

HOST = "127.0.0.1"


def request(
    process: psutil.Process,
    port: int,
    method: str,
    path: str,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 3,
) -> tuple[int, bytes]:
    """Return the reply's status and body. The status is 0 if that process does not answer."""
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=timeout)) as connection:
        if listens(process, port):
            connection.connect()
            # Holding the port both before and after proves that the connection went to it.
            if listens(process, port):
                connection.request(method, path, None if body is None else json.dumps(body), dict(headers or {}))
                reply = connection.getresponse()
                return reply.status, reply.read()
    return 0, b""


def listens(process: psutil.Process, port: int) -> bool:
    try:
        sockets = process.net_connections("tcp4")
    except psutil.Error:
        return False
    return any(found.status == psutil.CONN_LISTEN and found.laddr.port == port for found in sockets)
