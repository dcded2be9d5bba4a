import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import psutil
import pytest

from perdure import BlockError, TryAgain
from perdure.blocks.context import World
from perdure.blocks.tools import monty, sandbox
from tests.support.stack import ROOT, eventually, graph

BOTH = pytest.mark.parametrize("block", ["code.python", "code.sandbox"])


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setattr("tests.support.blocks.World", partial(World, sandbox=True))


async def failure(attempt):
    with pytest.raises(BlockError) as raised:
        await attempt
    assert type(raised.value) is BlockError, "It would be retried."
    return raised.value


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def descendants(name, pid=None, recursive=True):
    found = []
    for process in psutil.Process(pid).children(recursive):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() == name)
    return living(found)


@BOTH
@pytest.mark.parametrize(
    ("code", "result", "printed"),
    [
        ('print("é", n)\n{\n"twice": (n * 2,),\n1: values["Wind Speed"]}  # last', {"twice": [4], "1": None}, "é 2\n"),
        ("result = '''{{ n }}\nn'''\r\nprint(n)\r\n", "{{ n }}\nn", "2\n"),
        ("result = 1\nfor i in range(n):\n    result += 1", 3, ""),
        ("result = 1; n == 3", False, ""),
        ("x = 1", None, ""),
    ],
)
async def test_the_result_is_the_last_value_or_the_variable(run, block, code, result, printed):
    outputs = await run(block, code=code, values={"n": 2, "Wind Speed": None})

    assert (outputs["result"], outputs["printed"]) == (result, printed)


@BOTH
@pytest.mark.parametrize(
    ("code", "limits", "error", "words"),
    [
        (
            "def f():\n    return 1 / 0\nprint('so far')\nf()",
            {},
            "code-error",
            "^Line 2, `return 1 / 0`: ZeroDiv.*so far$",
        ),
        ("x = 1\ny = = 2", {}, "code-error", "^Line 2, `y = = 2`: SyntaxError"),
        ("[{1, 2}]", {}, "invalid-output", "not JSON.* set "),
        ("range(3)", {}, "invalid-output", "not JSON.* range "),
        ("float('nan')", {}, "invalid-output", "not JSON"),
        ("for i in range(10**9): pass", {"max_seconds": 0.1}, "time-limit", "0.1s.*max_seconds"),
        ("import time\ntime.sleep(20)", {"max_seconds": 0.1}, "time-limit", "0.1s"),
        ("x = 'a' * 100_000_000", {"max_memory_mb": 64}, "memory-limit", "^Line 1.*64 MB.*max_memory_mb"),
        ("for i in range(2000): print('a' * 1000)", {}, "too-large", "printed more than 1 MB"),
        ("'a' * 17_000_000", {}, "too-large", "larger than 16 MB"),
    ],
)
async def test_a_failure_says_what_and_where_and_is_final(run, block, code, limits, error, words):
    failed = await failure(run(block, code=code, **limits))

    assert (failed.code, bool(re.search(words, failed.message, re.DOTALL))) == (error, True), failed.message


@pytest.mark.parametrize(
    "line", ["import numpy", "def f(): yield 1", "class Mine(Exception): pass", "open('notes.txt')", "os.environ"]
)
async def test_what_monty_lacks_points_to_the_sandbox(run, line):
    failed = await failure(run("code.python", code=f"import os\n{line}"))

    assert (failed.message.startswith("Line 2"), "use code.sandbox" in failed.message) == (True, True)


async def test_monty_has_the_modules_that_the_docs_name(run):
    modules = re.findall(r"`(\w+)`", re.search("It imports (.*?)some of", (ROOT / "docs/code.md").read_text(), re.S)[1])

    assert (await run("code.python", code=f"import {', '.join(modules)}\n{len(modules)}"))["result"] == 20


async def test_calls_share_a_few_processes_and_no_state(run):
    code = "import time\ntime.sleep(0.02)\nsecret = n\nn"
    results = await asyncio.gather(*(run("code.python", code=code, values={"n": n}) for n in range(12)))

    assert [outputs["result"] for outputs in results] == list(range(12))
    assert 0 < len(descendants("monty", recursive=False)) <= monty.MAX_PROCESSES
    assert "NameError" in (await failure(run("code.python", code="secret"))).message


async def test_an_interpreter_that_is_killed_is_no_fault_of_the_code(run):
    await run("code.python", code="1")
    step = asyncio.create_task(run("code.python", code="for i in range(10**9): pass"))
    while not step.done():
        await asyncio.sleep(0.1)
        for process in descendants("monty", recursive=False):
            process.kill()

    assert isinstance(step.exception(), TryAgain)
    assert (await run("code.python", code="1"))["result"] == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_worker(ending):
    script = """if True:
        import asyncio
        from perdure.blocks.tools import monty, sandbox
        async def main():
            await monty.run(monty.Program("1", {}, 1, 64))
            await sandbox.run(monty.Program("setsid sleep 30 & sleep 30", {}, 30, 64), "shell", {})
        asyncio.run(main())
    """
    worker = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    eventually(lambda: len(descendants("sleep", worker.pid)) == 2)
    started = psutil.Process(worker.pid).children(recursive=True)
    assert "monty" in [process.name() for process in started]
    worker.send_signal(ending)
    worker.wait(20)

    eventually(lambda: not living(started), 10)


async def test_a_script_gets_values_and_files_and_gives_files(run):
    run.files["ref"] = b"b\na\n"
    code = (
        'echo "$name" $tags; mkdir out/more; sort names.txt > out/more/sorted.txt; printf "\\377" > out/raw; sleep 30 &'
    )
    values = {"name": "$(id)", "tags": [1]}

    outputs = await run(
        "code.sandbox", language="shell", code=code, values=values, files=[{"file": "ref", "name": "../names.txt"}]
    )

    assert (outputs["printed"], outputs["result"], descendants("sleep")) == ("$(id) [1]\n", None, [])
    assert {file["name"]: run.files[file["file"]] for file in outputs["files"]} == {
        "more/sorted.txt": b"a\nb\n",
        "raw": b"\xff",
    }


async def test_the_sandbox_sees_nothing_of_the_worker(run, standin, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_VAULT_TOKEN", "canary")
    monkeypatch.setenv("PERDURE_HOME", "/usr/share/doc")  # Even if it lies among the system's files.
    code = """if True:
        import os, socket
        result = {
            "variables": sorted(os.environ),
            "folders": [os.path.exists(path) for path in paths] + os.listdir("/usr/share/doc"),
            "writable": [path for path in ("/", "/usr/lib", "/dev", "/tmp", ".") if os.access(path, os.W_OK)],
            "processes": sum(name.isdigit() for name in os.listdir("/proc")),
            "connected": socket.socket().connect_ex(("127.0.0.1", port)) == 0,
        }
    """
    outputs = await run("code.sandbox", code=code, values={"paths": [str(tmp_path), str(ROOT)], "port": standin.port})

    assert os.listdir("/usr/share/doc")  # noqa: PTH208
    assert outputs["result"] == {
        "variables": ["HOME", "LANG", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PATH", "PWD", "PYTHONUNBUFFERED"],
        "folders": [False, False],
        "writable": ["/tmp", "."],
        "processes": 2,
        "connected": False,
    }


@pytest.mark.parametrize(
    ("language", "code", "words"),
    [
        ("shell", "echo oops >&2; false; echo on", "exited with status 1.\nIt printed: oops$"),
        ("shell", "echo a > kept; ln -s ../kept out/link", '"out/link" is a link'),
        ("shell", "rmdir out; ln -s /tmp out", '"out" is a link'),
        ("shell", "mkfifo out/pipe", "special file"),
        ("shell", "truncate -s 65MB out/sparse", "more than 100 files or 64 MB"),
        ("shell", "touch out/{1..101}", "more than 100 files"),
        ("shell", "head -c 70M /dev/zero > /tmp/big", "No space left"),
        ("shell", "touch {1..21000}; sleep 5", "too many files"),
        ("python", "import subprocess\n[subprocess.Popen(['sleep', '5']) for _ in range(80)]", "BlockingIOError"),
        ("python", "import os, time\nos.fork(), os.fork()\nx = b'a' * 30_000_000\ntime.sleep(5)", "more than 64 MB"),
        ("python", "import os\nos.memfd_create('unseen')", "not implemented"),
    ],
)
async def test_the_sandbox_holds_its_limits(run, language, code, words):
    failed = await failure(run("code.sandbox", language=language, code=code, max_memory_mb=64))

    assert re.search(words, failed.message), failed.message
    assert (run.files, descendants("sleep")) == ({}, [])


async def test_a_sandbox_that_cannot_start_says_how_to_mend_it(run, monkeypatch):
    monkeypatch.setitem(sandbox.DISKS, "/work", -1)
    refused = await failure(run("code.sandbox", code="1"))
    monkeypatch.setenv("PATH", "")
    missing = await failure(run("code.sandbox", code="1"))

    assert re.search(r"\(bwrap: .*user namespaces", refused.message)
    assert (missing.code, "apt install bubblewrap" in missing.message) == ("sandbox-unavailable", True)


def test_a_run_computes_and_the_sandbox_is_off_until_switched_on(ada):
    total = re.search("```yaml\n(.*?)```", (ROOT / "docs/code.md").read_text(), re.DOTALL)[1].encode()
    orders = [{"amount": 5, "paid": True}, {"amount": 7, "paid": False}]

    off = ada.run(graph("nodes: {box: {block: code.sandbox, with: {code: '1'}}}"))

    assert ada.run(total, {"orders": orders})["outputs"] == {"total": 5}
    assert ("PERDURE_SANDBOX=1" in off["errors"][0]["message"], ada.steps(off)[0]["attempts"]) == (True, 1)


async def test_a_value_with_any_name_is_reached_through_values(run):
    values = dict.fromkeys(["from", "class", "None", "match", "größe", "ﬁle", "_", "__debug__", "Wind Speed"], 1)

    assert (await run("code.python", code="sum(values.values()) + größe", values=values))["result"] == 10
