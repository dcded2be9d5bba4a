"""Runs code under bubblewrap. Nothing of the host is writable inside, and only the system's programs are visible.

The job goes in and its results come out through pipes, so no path that the code chose is ever opened on the host.
"""

import asyncio
import json
import os
import shutil
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.tools.programs import MAX_PRINTED_BYTES, MAX_RESULT_BYTES, Ending, Program, not_json
from perdure.blocks.tools.slots import Slots
from perdure.graph.values import Json, flaw, shown

MAX_FILES = 100
MAX_FILE_BYTES = 64_000_000
"""Of all the files that go in, and of all that come out."""
MAX_PROCESSES = 64
DISKS = {"/work": 192 << 20, "/tmp": 64 << 20, "/dev/shm": 16 << 20}

slots = Slots(4)

_SLACK_SECONDS = 20
_NOBODY = "65534"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_SYSTEM = [
    *(f"{top}/{part}" for top in ("/usr", "/usr/local", "") for part in ("bin", "sbin", "lib", "lib64", "libexec")),
    *("/usr/share", "/usr/include", "/usr/local/share", "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts"),
]
# The kernel does not hold root to a limit on processes, whatever it is called inside.
_LEAVE_ROOT = (
    f"import os,sys; os.setgroups([]); os.setgid({_NOBODY}); os.setuid({_NOBODY}); os.execv(sys.argv[1], sys.argv[1:])"
)


async def gathered(files: Sequence[File], ctx: Context) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    for file in files:
        name = file.name.replace("\\", "/").rpartition("/")[2]
        if name in ("", ".", "..", "out") or "\0" in name or len(name.encode()) > 255:
            raise BlockError(f"A file in the sandbox cannot be named {shown(name)}. Rename it.", code="invalid-input")
        if name in contents:
            raise BlockError(f"Two of the files are named {shown(name)}. Rename one.", code="invalid-input")
        contents[name] = await ctx.read(file)
        if sum(map(len, contents.values())) > MAX_FILE_BYTES:
            raise BlockError(f"The files are larger than {MAX_FILE_BYTES // 10**6} MB together.", code="too-large")
    return contents


async def run(program: Program, language: str, files: dict[str, bytes]) -> Ending:
    command, job = await asyncio.to_thread(lambda: (_command(), _job(program, language, files)))
    # Without any variables: the sandbox could read those of bubblewrap itself.
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env={}, cwd="/", start_new_session=True
    )
    try:
        async with asyncio.timeout(program.seconds + _SLACK_SECONDS):
            return await _exchange(process, program, [job, *files.values()])
    except TimeoutError:
        raise program.over("time") from None
    finally:
        assert process.stdin is not None
        process.stdin.close()
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def _job(program: Program, language: str, files: dict[str, bytes]) -> bytes:
    limits = {
        "seconds": program.seconds,
        "memory": program.memory_mb << 20,
        "processes": MAX_PROCESSES,
        "printed": MAX_PRINTED_BYTES,
        "result": MAX_RESULT_BYTES,
        "files": MAX_FILES,
        "file_bytes": MAX_FILE_BYTES,
    }
    sizes = {name: len(content) for name, content in files.items()}
    job = {"language": language, "code": program.code, "values": program.values, "files": sizes, "limits": limits}
    return json.dumps(job).encode() + b"\n"


async def _exchange(process: Process, program: Program, job: list[bytes]) -> Ending:
    assert process.stdin is not None
    assert process.stdout is not None
    assert process.stderr is not None
    with suppress(OSError, RuntimeError):  # It did not start, and says why below.
        for part in job:
            process.stdin.write(part)
            await process.stdin.drain()
    started = await process.stdout.readline()
    if not (size := await process.stdout.readline()):
        reason = (await process.stderr.read(2000)).decode(errors="replace").strip()
        if started:
            raise TryAgain(f"The sandbox was killed. {reason}".strip(), code="interpreter-died")
        raise _unavailable(
            f"it does not start ({reason}). bubblewrap needs unprivileged user namespaces: see the sysctls "
            "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns, or the container's profile"
        )
    report = await asyncio.to_thread(json.loads, await _read(process, int(size), 8 * MAX_RESULT_BYTES))
    if failure := _failure(program, report):
        raise failure
    files: dict[str, bytes] = {}
    for name, length in report["files"][:MAX_FILES]:
        files[name] = await _read(process, length, MAX_FILE_BYTES - sum(map(len, files.values())))
    if flawed := await asyncio.to_thread(flaw, report.get("result")):
        raise not_json(f"it {flawed}")
    return Ending(report.get("result"), report["printed"], files)


async def _read(process: Process, size: int, most: int) -> bytes:
    assert process.stdout is not None
    if size > most:
        raise BlockError("The sandbox gave back more than it may.", code="too-large")
    return await process.stdout.readexactly(size)


def _failure(program: Program, report: dict[str, Json]) -> BlockError | None:
    line = report["line"] if type(report.get("line")) is int else None
    match report.get("over"):
        case "time" | "memory" | "printed" | "result" as limit:
            return program.over(limit, line)
        case "files":
            limits = f"{MAX_FILES} files or {MAX_FILE_BYTES // 10**6} MB"
            return BlockError(f'The folder "out" holds more than {limits}.', code="too-large")
        case "entries":
            return BlockError("The code made too many files and folders.", code="too-large")
    if "not_json" in report:
        return not_json(str(report["not_json"]))
    return program.failed(str(report["error"]), line, report["printed"]) if "error" in report else None


def _command() -> list[str]:
    if sys.platform != "linux" or (bwrap := shutil.which("bwrap")) is None:
        raise _unavailable("`bwrap` is not on the worker's PATH. It needs Linux, and `apt install bubblewrap`")
    if (python := shutil.which("python3", path=_PATH)) is None:
        raise _unavailable("the system has no Python of its own. Run `apt install python3`")
    return [
        *([sys.executable, "-I", "-S", "-c", _LEAVE_ROOT] if os.geteuid() == 0 else []),
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"),
        *("--as-pid-1", "--cap-drop", "ALL", "--uid", _NOBODY, "--gid", _NOBODY, "--hostname", "sandbox"),
        *_mounts(),
        *("--chdir", "/work", "--clearenv", "--setenv", "PATH", _PATH, "--setenv", "LANG", "C.UTF-8"),
        *(python, "-I", "-u", "-c", Path(__file__).with_name("sandbox_main.py").read_text()),
    ]


def _mounts() -> Iterator[str]:
    shown_to_it = []
    for path in map(Path, _SYSTEM):
        if path.is_symlink():
            yield from ("--symlink", str(path.readlink()), str(path))
        elif path.exists():
            shown_to_it.append(path)
            yield from ("--ro-bind", str(path), str(path))
    for own in {Path(os.environ.get("PERDURE_HOME") or "/").resolve(), Path.home().resolve(), Path.cwd()}:
        if own.is_dir() and any(path in own.parents for path in shown_to_it):
            yield from ("--tmpfs", str(own), "--remount-ro", str(own))
    yield from ("--proc", "/proc", "--dev", "/dev")
    for folder, size in DISKS.items():
        yield from ("--size", str(size), "--tmpfs", folder)
    yield from ("--remount-ro", "/dev", "--remount-ro", "/")


def _unavailable(reason: str) -> BlockError:
    return BlockError(f"The sandbox cannot be used: {reason}.", code="sandbox-unavailable")
