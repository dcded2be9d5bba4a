"""How soon a run moves after its worker is killed, and how soon a cancel reaches an open request."""

import os
import queue
import signal
import threading
import time
from datetime import datetime

from benchmarks.rig import Rig, report, rig, serving

TIMES = 5


def measure() -> None:
    with rig() as bench:
        arrivals: queue.Queue[threading.Event] = queue.Queue()

        def hold(_: bytes) -> bytes:
            arrivals.put(release := threading.Event())
            release.wait(60)
            return b"ok"

        with serving(hold) as url:
            call = {"block": "http.request", "with": {"method": "POST", "url": url, "idempotent": True}}
            bench.save(nodes={"call": call})
            report(
                "kill -9 during a request, to the request's retry",
                [_mid_request(bench, arrivals) for _ in range(TIMES)],
            )
            report("cancel during a request, to the run's end", [_cancel(bench, arrivals) for _ in range(TIMES)])
        report("kill -9 during pure steps, to the next recorded step", [_mid_burst(bench) for _ in range(TIMES)])


def _kill(bench: Rig) -> float:
    os.kill(bench.pid("server"), signal.SIGKILL)
    return time.time()


def _mid_request(bench: Rig, arrivals: queue.Queue[threading.Event]) -> float:
    run = bench.start()
    lost = arrivals.get(timeout=60)
    killed = _kill(bench)
    arrivals.get(timeout=60).set()
    seconds = time.time() - killed
    lost.set()
    bench.finish(run)
    return seconds


def _cancel(bench: Rig, arrivals: queue.Queue[threading.Event]) -> float:
    run = bench.start()
    open_request = arrivals.get(timeout=60)
    time.sleep(0.6)
    began = time.time()
    bench.api.post(f"/runs/{run['id']}/cancel")
    assert bench.api.get(f"/runs/{run['id']}", wait=60)["finished_at"]
    open_request.set()
    return time.time() - began


def _mid_burst(bench: Rig) -> float:
    loop = {"block": "flow.value", "from": {"value": ["seed.value", "loop.value"]}}
    bench.save(settings={"max_steps": 500_000}, nodes={"seed": {"block": "flow.value"}, "loop": loop})
    run = bench.start()
    time.sleep(1.5)
    killed = _kill(bench)
    try:
        moments = (datetime.fromisoformat(event["at"]).timestamp() for event in bench.api.events(run["id"]) if event)
        return next(moment for moment in moments if moment > killed + 0.1) - killed
    finally:
        bench.api.post(f"/runs/{run['id']}/cancel")
        bench.api.get(f"/runs/{run['id']}", wait=60)
