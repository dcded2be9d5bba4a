"""A throwaway installation to measure, and a server on loopback for its graphs to call."""

import asyncio
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import asyncpg
from temporalio.client import Client

from perdure.chaos.throwaway import throwaway
from perdure.client.api import Api
from perdure.graph.values import Json
from perdure.local import Installation, Status


@dataclass
class Rig:
    installation: Installation
    api: Api

    def up(self) -> Status:
        return self.installation.up(say=lambda _: None)

    def pid(self, name: str) -> int:
        return self.up().pids[name] or 0

    def save(self, **parts: Json) -> None:
        self.api.post("/graphs", {"format": 1, "name": "bench", **parts})

    def start(self, **inputs: Json) -> Json:
        return self.api.post("/runs", {"graph": "bench", "inputs": inputs})

    def finish(self, run: Json) -> Json:
        while not run["finished_at"]:
            run = self.api.get(f"/runs/{run['id']}", wait=60)
        assert run["status"] == "completed", run["errors"]
        return run


@contextmanager
def rig() -> Iterator[Rig]:
    with throwaway() as installation:
        yield Rig(installation, Api(installation.up(say=lambda _: None).url, installation.token()))


@contextmanager
def serving(answer: Callable[[bytes], bytes], content_type: str = "text/plain") -> Iterator[str]:
    """Gives the address of a server that answers each request's body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            content = answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            with suppress(OSError):
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256
        block_on_close = False

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def database_bytes(url: str) -> int:
    connection = await asyncpg.connect(url)
    try:
        return int(await connection.fetchval("SELECT pg_database_size(current_database())"))
    finally:
        await connection.close()


async def histories(address: str, run: str) -> list[tuple[int, int]]:
    client = await Client.connect(address)
    while (await client.get_workflow_handle(run).describe()).close_time is None:
        await asyncio.sleep(0.1)
    found, earlier = [], None
    while earlier != "":
        events = (await client.get_workflow_handle(run, run_id=earlier).fetch_history()).events
        found.append((len(events), sum(event.ByteSize() for event in events)))
        earlier = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return found


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def report(what: str, seconds: list[float]) -> None:
    scale, unit = (1000, "ms") if max(seconds) < 1 else (1, "s")
    low, middle, high = (scale * pick(seconds) for pick in (min, statistics.median, max))
    print(f"  {what}: median {middle:.3g} {unit} of {len(seconds)} ({low:.3g} to {high:.3g})", flush=True)
