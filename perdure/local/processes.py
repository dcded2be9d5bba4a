"""Processes that outlive whoever started them.

None runs before its id and start time are on disk, and none is signalled unless both still match.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import psutil

from perdure.local import logs
from perdure.local.home import Home, read_json, write_json

# The shell becomes the program only once it is sent a line. If its parent dies first, it reads nothing and exits.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@"', "perdure")


@dataclass(frozen=True)
class Command:
    args: Sequence[str | Path]
    cwd: Path
    env: Mapping[str, str] = field(repr=False)
    account: tuple[int, int] | None = None
    stdin: str = field(default="", repr=False)


@dataclass(frozen=True)
class Record:
    """A process as it was started. `plan` is a digest of its settings; `ready` says that it has been healthy."""

    pid: int
    started: str
    home: str
    plan: str = ""
    ready: bool = False

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            if _start_time(process) == self.started and _runs(process):
                return process
        return None


def read_record(home: Home, name: str) -> Record | None:
    """The records in a copied home describe the original's processes, and are ignored."""
    stored = read_json(home.run / f"{name}.json")
    return Record(**stored) if stored and stored["home"] == home.identity() else None


def write_record(home: Home, name: str, record: Record) -> None:
    write_json(home.run / f"{name}.json", asdict(record))


def forget(home: Home, name: str) -> None:
    (home.run / f"{name}.json").unlink(missing_ok=True)


def start(home: Home, name: str, command: Command, plan: str = "") -> tuple[Record, subprocess.Popen[bytes]]:
    """Start a command in a session of its own, writing to the log of that name."""
    user, group = command.account or (None, None)
    with logs.open_for_append(home.log(name)) as log:
        child = subprocess.Popen(
            [*_GATE, *command.args],
            cwd=command.cwd,
            env={**command.env, "PERDURE_HOME": str(home.path)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            user=user,
            group=group,
            extra_groups=[] if command.account else None,
            umask=0o077,
        )
    assert child.stdin is not None
    with child.stdin as gate:
        record = Record(child.pid, _start_time(psutil.Process(child.pid)), home.identity(), plan)
        threading.Thread(target=child.wait, daemon=True).start()
        write_record(home, name, record)
        gate.write(f"\n{command.stdin}".encode())
    return record, child


def stop(record: Record, how: signal.Signals, patience: float) -> bool:
    """Ask a process to end, then kill it and what it started. Says whether it was running."""
    if (process := record.find()) is None:
        return False
    with suppress(psutil.NoSuchProcess):
        process.send_signal(how)
        process.resume()
    wait_until(lambda: not _runs(process), patience)
    kill(session(record))
    return True


def session(record: Record) -> list[psutil.Process]:
    """The live processes in the session that this one led. Only certain while it runs or has just ended."""
    members = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == record.pid and _runs(process := psutil.Process(pid)):
                members.append(process)
    return members


def strays(home: Home, record: Record) -> list[psutil.Process]:
    """What a process that died unwatched left behind. Its id may have been reused, so the environment must agree."""
    found = []
    for process in session(record):
        with suppress(psutil.Error):
            if process.pid == record.pid:
                return []
            if process.environ().get("PERDURE_HOME") == str(home.path):
                found.append(process)
    return found


def kill(doomed: Iterable[psutil.Process]) -> bool:
    """Kill these and wait for them to go. Says whether any was running."""
    running = [process for process in doomed if _runs(process)]
    for process in running:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(_runs, running)), 10)
    return bool(running)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _runs(process: psutil.Process) -> bool:
    # A killed process shows as a zombie while its other threads still hold its ports and files.
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _start_time(process: psutil.Process) -> str:
    if sys.platform != "linux":
        return str(process.create_time())
    # Linux derives create_time() from the wall clock, so it moves when the clock is set. Ticks since boot do not.
    fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    return f"{_boot_id()}+{int(fields[19])}"


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "boot"
