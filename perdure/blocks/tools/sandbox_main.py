"""The first process inside the sandbox: it runs the code in a child, holds it to its limits, and reports.

The system's Python runs this text, so it imports nothing of ours and suits Python 3.8. As process 1 it takes no signal
from the code, and all other processes die with it.
"""

from __future__ import annotations

import ast
import ctypes
import json
import linecache
import os
import resource
import select
import signal
import stat
import struct
import sys
import time
import types
from contextlib import suppress
from pathlib import Path
from typing import Any

_SOURCE = "<code>"
_VERDICT = Path("/tmp/.verdict")
_OUT = Path("/work/out")
_MAX_ENTRIES = 20_000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP = 4, 22
# Calls that hold memory which no process is seen to use, or that reach what no namespace separates: memfd_create,
# shmget, semget, msgget, add_key, request_key, keyctl, bpf, perf_event_open, userfaultfd, io_uring_setup, memfd_secret.
_REFUSED_CALLS = {
    "x86_64": (0xC000003E, (319, 29, 64, 68, 248, 249, 250, 321, 298, 323, 425, 447)),
    "aarch64": (0xC00000B7, (279, 194, 190, 186, 217, 218, 219, 280, 241, 282, 425, 447)),
}


def _main() -> None:
    os.write(1, b"started\n")
    job = json.loads(sys.stdin.buffer.readline())
    for name, size in job["files"].items():
        Path(name).write_bytes(sys.stdin.buffer.read(size))
    _OUT.mkdir()
    with suppress(OSError):  # If the machine runs short of memory, the sandbox goes before the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _prctl(_PR_SET_DUMPABLE, 0)  # Or the code could reach into this process.
    hearing, speaking = os.pipe()
    if (child := os.fork()) == 0:
        for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), speaking, speaking)):
            os.dup2(source, target)
        _confine(job["limits"])
        return _python(job) if job["language"] == "python" else _shell(job)
    os.close(speaking)
    report = _watch(child, hearing, job["limits"])
    try:
        files = [] if "over" in report or "error" in report else _outputs(job["limits"], report)
    except (OSError, UnicodeError) as error:
        files, report["error"] = [], f'A file in "out" cannot be read: {error}'
    report["files"] = [[name, len(content)] for name, content in files]
    text = json.dumps(report).encode()
    with open(1, "wb") as stream:
        stream.writelines([b"%d\n" % len(text), text, *(content for _, content in files)])
    return None


def _prctl(option: int, value: int, pointer: object = None) -> None:
    if ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), pointer, None, None):
        raise OSError(f"prctl({option}) failed")


def _confine(limits: dict[str, Any]) -> None:
    _prctl(_PR_SET_DUMPABLE, 1)
    for limit, wanted in (
        (resource.RLIMIT_DATA, limits["memory"]),
        (resource.RLIMIT_NPROC, limits["processes"]),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(limit, (most, most))
    os.environ.update(HOME="/tmp", PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if os.uname().machine in _REFUSED_CALLS:
        _refuse(*_REFUSED_CALLS[os.uname().machine])


def _refuse(architecture: int, calls: tuple[int, ...]) -> None:
    """A seccomp filter under which these calls, and all those of another ABI, fail with ENOSYS."""
    load, equal, at_least, give = 0x20, 0x15, 0x35, 0x06
    refusal = (give, 0, 0, 0x50000 | 38)
    steps = [(load, 0, 0, 4), (equal, 1, 0, architecture), refusal, (load, 0, 0, 0), (at_least, 0, 1, 1 << 30), refusal]
    for call in calls:
        steps += [(equal, 0, 1, call), refusal]
    steps.append((give, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _prctl(_PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))


def _shell(job: dict[str, Any]) -> None:
    script = Path("/tmp/script")
    script.write_text(job["code"].replace("\r\n", "\n"))
    shell = "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"
    for restored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the script would inherit that.
        signal.signal(restored, signal.SIG_DFL)
    values = {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in job["values"].items()}
    try:
        os.execve(shell, [shell, "-e", str(script)], {**os.environ, **values})
    except (OSError, ValueError) as error:
        reason = f'"values" cannot be passed as environment variables ({error}). Pass large or binary data as a file.'
        _VERDICT.write_text(json.dumps({"error": reason}))


def _python(job: dict[str, Any]) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    names, code, pid = vars(module), job["code"], os.getpid()
    names.update({"values": job["values"]}, **{k: v for k, v in job["values"].items() if k.isidentifier()})
    linecache.cache[_SOURCE] = (len(code), None, code.splitlines(True), _SOURCE)
    sys.path.insert(0, "/work")
    try:
        value = _evaluate(code, names)
    except Exception as error:
        verdict = json.dumps(_blame(error))
    else:
        try:
            result = names.get("result") if value is None else value
            verdict = json.dumps({"result": result}, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            verdict = json.dumps({"not_json": str(error)})
        except MemoryError:
            verdict = json.dumps({"over": "memory"})
    if os.getpid() == pid:
        if len(verdict) > job["limits"]["result"]:
            verdict = json.dumps({"over": "result"})
        _VERDICT.write_text(verdict, errors="backslashreplace")


def _evaluate(code: str, names: dict[str, Any]) -> object:
    tree = ast.parse(code, _SOURCE)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, _SOURCE, "exec", dont_inherit=True), names)
        if isinstance(last, ast.Expr):
            return eval(compile(ast.Expression(last.value), _SOURCE, "eval", dont_inherit=True), names)
    except SystemExit as leaving:
        if leaving.code:
            raise
    return None


def _blame(error: Exception) -> dict[str, Any]:
    line, reason, trace = None, str(error), error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == _SOURCE else line
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and error.filename == _SOURCE:
        line, reason = error.lineno, error.msg
    if isinstance(error, MemoryError):
        return {"over": "memory", "line": line}
    return {"error": f"{type(error).__name__}: {reason[:2000]}", "line": line}


def _watch(child: int, hearing: int, limits: dict[str, Any]) -> dict[str, Any]:
    deadline, printed, status, over = time.monotonic() + limits["seconds"], bytearray(), None, None
    while status is None and over is None:
        if select.select([hearing], [], [], 0.02)[0]:
            printed += (chunk := os.read(hearing, 1 << 16))
            time.sleep(0 if chunk else 0.002)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = ended[1] if ended[0] == child else status
        if len(printed) > limits["printed"]:
            over = "printed"
        elif status is None:
            over = "time" if time.monotonic() > deadline else _overuse(limits["memory"])
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # From process 1 of a namespace: all the others in it.
    with suppress(ChildProcessError):
        while True:
            os.wait()
    while chunk := os.read(hearing, 1 << 16):
        printed += chunk
    if over or len(printed) > limits["printed"]:
        return {"over": over or "printed"}
    report = {**_verdict(limits["result"]), "printed": printed.decode(errors="replace")}
    if status and os.WIFSIGNALED(status):
        report.setdefault("error", f"The code was ended by signal {os.WTERMSIG(status)}.")
    elif status:
        report.setdefault("error", f"The code exited with status {os.WEXITSTATUS(status)}.")
    return report


def _overuse(memory: int) -> str | None:
    """The kernel limits each process by itself, so their sum is watched here."""
    used = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            lines = (process / "status").read_bytes().splitlines() if process.name != "1" else []
            used += sum(int(line.split()[1]) << 10 for line in lines if line.startswith((b"RssAnon", b"RssShmem")))
    entries = sum(disk.f_files - disk.f_ffree for disk in map(os.statvfs, ("/work", "/tmp", "/dev/shm")))
    return "memory" if used > memory else "entries" if entries > _MAX_ENTRIES else None


def _verdict(most: int) -> dict[str, Any]:
    """The code could have written it, and is believed only about itself."""
    with suppress(OSError, ValueError, RecursionError):
        if stat.S_ISREG((found := _VERDICT.lstat()).st_mode):
            if found.st_size > most:
                return {"over": "result"}
            verdict = json.loads(_VERDICT.read_bytes())
            return verdict if isinstance(verdict, dict) else {}
    return {}


def _outputs(limits: dict[str, Any], report: dict[str, Any]) -> list[tuple[str, bytes]]:
    """No other process is left, so what is a plain file now stays one."""
    files: list[tuple[str, bytes]] = []
    size, left = 0, [_OUT] if os.path.lexists(_OUT) else []
    while left:
        path = left.pop()
        found, name = path.lstat(), path.relative_to(_OUT.parent).as_posix().encode().decode()
        if stat.S_ISDIR(found.st_mode):
            left += sorted(path.iterdir(), reverse=True)
        elif path == _OUT or not stat.S_ISREG(found.st_mode):
            report["error"] = f'"{name}" is a link or a special file. Only plain files in the folder "out" come back.'
            return []
        elif (size := size + found.st_size) > limits["file_bytes"] or len(files) == limits["files"]:
            report["over"] = "files"
            return []
        else:
            files.append((name.partition("/")[2], path.read_bytes()))
    return files


if __name__ == "__main__" and os.getpid() == 1:
    _main()
