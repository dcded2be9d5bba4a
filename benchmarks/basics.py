"""What a user feels first: the command line, starting up, short runs, and memory at rest."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.rig import Rig, report, rig, serving, timed


def measure() -> None:
    command = str(Path(sys.executable).with_name("perdure"))

    def perdure(*args: str) -> float:
        return timed(lambda: subprocess.run([command, *args], capture_output=True, check=True))

    report("perdure --help", [perdure("--help") for _ in range(11)])
    with rig() as bench:
        starts = []
        for _ in range(5):
            bench.installation.down()
            starts.append(perdure("up", "--detach"))
        report("perdure up, on an existing installation", starts)
        time.sleep(10)
        _memory(bench)
        _pure_chain(bench)
        _effect_chain(bench)


def _memory(bench: Rig) -> None:
    """Proportional set size, so that pages which PostgreSQL's processes share are counted once."""
    parts = {}
    for name in ("server", "temporal", "postgres", "vault", "supervisor"):
        process = psutil.Process(bench.pid(name))
        family = [process, *(process.children(recursive=True) if name != "supervisor" else ())]
        parts[name] = sum(member.memory_full_info().pss for member in family) // 10**6
    print(f"  idle stack: {sum(parts.values())} MB {parts}")


def _pure_chain(bench: Rig) -> None:
    nodes = {
        f"n{n}": {
            "block": "math.calculate",
            "with": {"op": "add", "b": 1},
            "from": {"a": f"n{n - 1}.result" if n else "inputs.x"},
        }
        for n in range(100)
    }
    bench.save(inputs={"x": "number"}, nodes=nodes, outputs={"y": "n99.result"})

    def once() -> None:
        assert bench.finish(bench.start(x=1))["outputs"] == {"y": 101}

    report("chain of 100 pure steps, through the API", [timed(once) for _ in range(35)][5:])


def _effect_chain(bench: Rig) -> None:
    with serving(lambda body: body + b"x") as url:
        nodes = {
            f"n{n}": {
                "block": "http.request",
                "with": {"method": "POST", "url": url},
                "from": {"body": f"n{n - 1}.body"} if n else {},
            }
            for n in range(100)
        }
        bench.save(nodes=nodes, outputs={"y": "n99.body"})

        def once() -> None:
            assert bench.finish(bench.start())["outputs"] == {"y": "x" * 100}

        report("chain of 100 POST requests on loopback", [timed(once) for _ in range(4)][1:])
