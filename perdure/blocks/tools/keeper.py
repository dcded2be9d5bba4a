"""Runs a program, and ends all that it has started once it exits or the worker lets go.

It is run as a script. The command comes over a socket, whose other end closes also when the worker is killed.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

GRACE_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36


def _keep() -> None:
    lifeline = os.fdopen(int(sys.argv[1]), "rb", buffering=0)
    command, env = json.loads(lifeline.readline())
    if sys.platform == "linux":  # Orphans become our children, even those that have left the process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())

    def watch(wait: Callable[[], object]) -> None:
        with suppress(OSError):
            wait()
        over.set()

    with tempfile.TemporaryDirectory(prefix="perdure-mcp-", ignore_cleanup_errors=True) as folder:
        try:
            child = subprocess.Popen(command, env=env, cwd=folder, start_new_session=True)
        except OSError as error:
            sys.exit(f"{command[0]} cannot be run on the worker: {error.strerror}.")
        for stream in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        for wait in (lifeline.read, child.wait):
            threading.Thread(target=watch, args=(wait,), daemon=True).start()
        over.wait()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            with suppress(OSError):
                os.killpg(child.pid, ending)
        _end_strays()


def _end_strays() -> None:
    with suppress(ChildProcessError):  # That is how it ends: none is left.
        os.waitpid(-1, os.WNOHANG)
        import psutil

        while True:
            for stray in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    stray.kill()
            os.wait()


if __name__ == "__main__":
    _keep()
