"""A long tool loop from a large start. The model and the tool are on loopback, and answer at once."""

import asyncio
import os
import signal
import time
from collections.abc import Iterator

from benchmarks.rig import Rig, database_bytes, histories, rig, serving
from perdure.graph.values import Json
from perdure.testing import Answer, ModelServer, Received

_START_TOKENS, _CONTEXT_TOKENS, _RESULT_BYTES = 200_000, 400_000, 5000


def measure() -> None:
    for turns, kills, tool in ((100, 0, "pure"), (1000, 0, "pure"), (1000, 0, "http"), (1000, 5, "http")):
        with rig() as bench, ModelServer(keep=False, context_window=_CONTEXT_TOKENS) as model:
            _loop(bench, model, turns, kills, tool)


def _loop(bench: Rig, model: ModelServer, turns: int, kills: int, tool: str) -> None:
    database = bench.up().database_url or ""
    fetched: list[bytes] = []

    def fetch(body: bytes) -> bytes:
        fetched.append(body)
        return body + b" " + os.urandom(_RESULT_BYTES // 2).hex().encode()

    def reply(request: Received) -> Answer:
        results = (message.text for message in reversed(request.messages) if "page-" in message.text[:40])
        done = int(next(results, "page-0 ").partition("page-")[2].partition(" ")[0])
        if kills and done == turns // 2 and "approved" not in request.messages[-1].text:
            return Answer(calls=[("ask", {})])
        page = (
            {"body": f"page-{done + 1}"}
            if tool == "http"
            else {"values": {"n": done + 1, "text": os.urandom(10).hex()}}
        )
        return Answer("Done.") if done == turns else Answer(calls=[("read", page)])

    model.script(reply)
    bench.api.send("PUT", "/credentials/compatible", {"provider": "compatible", "base_url": model.url})
    bench.api.send("PUT", "/prices", {"model": "compatible/m", "input": 1, "output": 1})
    with serving(fetch) as url:
        request = {"method": "POST", "url": url, "idempotent": True}
        tools = {
            "http": {"block": "http.request", "with": request, "parameters": {"body": "string"}},
            "pure": {
                "block": "text.template",
                "with": {"template": f"page-{{{{ n }}}} {{{{ text * {_RESULT_BYTES // 20} }}}}"},
            },
        }
        given = {"model": "compatible/m", "max_turns": turns + 2, "context_tokens": _CONTEXT_TOKENS}
        agent = {"block": "ai.agent", "with": given, "from": {"prompt": "inputs.task"}, "tools": ["read", "ask"]}
        nodes = {"agent": agent, "read": tools[tool], "ask": {"block": "human.approve"}}
        bench.save(inputs={"task": "string"}, nodes=nodes, outputs={"text": "agent.text"})
        before, began = asyncio.run(database_bytes(database)), time.perf_counter()
        run = bench.start(task=os.urandom(2 * _START_TOKENS).hex())
        for _ in _moments(bench, run, model, [turns * n // (kills + 1) + 7 for n in range(1, kills + 1)]):
            os.kill(bench.pid("server"), signal.SIGKILL)
        assert bench.finish(run)["outputs"] == {"text": "Done."}
        seconds = time.perf_counter() - began
    assert tool == "pure" or len(set(fetched)) == turns
    found = asyncio.run(histories(bench.up().temporal_address or "", run["id"]))
    count, (events, size) = len(found), map(max, zip(*found, strict=True))
    print(
        f"  {turns:,} turns, {tool} tool, {kills} kills: {seconds:.1f} s, of which the model {model.busy_seconds:.1f};"
        f" {1000 * (seconds - model.busy_seconds) / turns:.0f} ms a turn; {model.count:,} requests;"
        f" stored {(asyncio.run(database_bytes(database)) - before) / 1e6:.1f} MB;"
        f" {count} histories, at most {events:,} events and {size / 1e6:.1f} MB",
        flush=True,
    )


def _moments(bench: Rig, run: Json, model: ModelServer, counts: list[int]) -> Iterator[None]:
    """Returns to the caller whenever the model has had so many requests, and approves what waits meanwhile."""
    for count in counts:
        while model.count < count:
            time.sleep(0.25)
            for approval in bench.api.items("/approvals", run=run["id"], status="pending"):
                bench.api.post(f"/approvals/{approval['id']}/decision", {"approve": True})
        yield
