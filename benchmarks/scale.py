"""Large runs at one and ten times a size, each on a new installation: time, stored bytes, history and memory."""

import asyncio
import json
import random
import re
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.rig import Rig, database_bytes, histories, rig, serving
from perdure.graph.values import Json


def measure() -> None:
    print("  | Work | Time, s | Stored, MB | Histories | Largest, events | Largest, MB | Server peak, MB |")
    shapes = [
        ("{:,} MB of text through 4 steps", _text, 5),
        ("{:,} MB of JSON rows through 4 steps", _rows, 5),
        ("flow.each over {:,} pure items", _each, 10_000),
        ("a loop of {:,} pure steps", _loop, 5000),
        ("flow.each over {:,} POST requests", _requests, 500),
    ]
    for what, shape, size in shapes:
        for times in (1, 10):
            _row(what.format(size * times), shape, size * times)


def _row(what: str, shape: Callable[[Rig, int], Json], size: int) -> None:
    with rig() as bench:
        status = bench.up()
        before, began = asyncio.run(database_bytes(status.database_url)), time.perf_counter()
        run = shape(bench, size)
        seconds = time.perf_counter() - began
        assert bench.up().pids == status.pids, "A process was restarted."
        peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{status.pids['server']}/status").read_text())[0]
        stored = asyncio.run(database_bytes(status.database_url)) - before
        events, sizes = zip(*asyncio.run(histories(status.temporal_address, run["id"])), strict=True)
    figures = f"{seconds:.1f} | {stored / 10**6:.1f} | {len(events)} | {max(events):,} | {max(sizes) / 10**6:.2f}"
    print(f"  | {what} | {figures} | {int(peak) * 1024 // 10**6} |", flush=True)


def _text(bench: Rig, megabytes: int) -> Json:
    return _value(bench, random.Random(1).randbytes(megabytes * 500_000).hex())


def _rows(bench: Rig, megabytes: int) -> Json:
    rng = random.Random(1)
    return _value(
        bench, [{"id": 10**6 + n, "ok": True, "note": rng.randbytes(29).hex()} for n in range(megabytes * 10_000)]
    )


def _value(bench: Rig, value: Json) -> Json:
    content = json.dumps(value).encode()
    with serving(lambda body: b"%d" % len(body) if body else content, "application/json") as url:
        post = {"block": "http.request", "with": {"method": "POST", "url": url}}
        nodes = {
            "get": post,
            "pass": {"block": "flow.value", "from": {"value": "get.body"}},
            "nap": {"block": "flow.sleep", "with": {"duration": "1ms"}, "from": {"value": "pass.value"}},
            "put": post | {"from": {"body": "nap.value"}},
        }
        bench.save(nodes=nodes, outputs={"sent": "put.body", "value": "nap.value"})
        run = bench.finish(bench.start())
    assert run["outputs"] == {"sent": len(value if isinstance(value, str) else content), "value": value}
    return run


def _fan_out(bench: Rig, items: list[Json], node: Json, pin: str) -> Json:
    each = {"block": "flow.each", "with": {"graph": "one", "concurrency": 20}, "from": {"items": "inputs.items"}}
    one = {"inputs": {"item": "any"}, "nodes": {"work": node}, "outputs": {"y": f"work.{pin}"}}
    bench.save(inputs={"items": "list"}, nodes={"all": each}, outputs={"results": "all.results"}, graphs={"one": one})
    return bench.finish(bench.start(items=items))


def _each(bench: Rig, count: int) -> Json:
    double = {"block": "math.calculate", "with": {"op": "multiply", "b": 2}, "from": {"a": "inputs.item"}}
    run = _fan_out(bench, list(range(count)), double, "result")
    assert run["outputs"]["results"] == [{"y": 2 * n} for n in range(count)]
    return run


def _requests(bench: Rig, count: int) -> Json:
    with serving(lambda body: body) as url:
        post = {"block": "http.request", "with": {"method": "POST", "url": url}, "from": {"body": "inputs.item"}}
        run = _fan_out(bench, list(range(count)), post, "body")
    assert run["outputs"]["results"] == [{"y": str(n)} for n in range(count)]
    return run


def _loop(bench: Rig, steps: int) -> Json:
    nodes = {
        "next": {"block": "math.calculate", "with": {"op": "add", "b": 1}, "from": {"a": ["inputs.x", "more.then"]}},
        "more": {"block": "flow.if", "with": {"op": "<", "right": steps // 2}, "from": {"left": "next.result"}},
    }
    outputs = {"seen": {"source": "next.result", "collect": True}}
    bench.save(settings={"max_steps": steps}, inputs={"x": "number"}, nodes=nodes, outputs=outputs)
    run = bench.finish(bench.start(x=0))
    assert run["outputs"]["seen"] == list(range(1, steps // 2 + 1))
    return run
