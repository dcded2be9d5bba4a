"""Keeps one service running: adopts or starts it, restarts it at once when it dies, and backs off if that repeats."""

import signal
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from subprocess import Popen

from perdure.errors import PerdureError, Unavailable
from perdure.local import logs, processes
from perdure.local.home import Home, read_json, write_json
from perdure.local.ports import Ports
from perdure.local.processes import Record
from perdure.local.service import Service

# Seconds before each restart in a row. A service that ran for _STEADY_SECONDS begins the list again.
_PAUSES = (0, 0, 0.25, 0.5, 1, 2, 3)
_STEADY_SECONDS = 10
_TEND_SECONDS = 2


@dataclass(frozen=True)
class Failures:
    """How often a service has failed to start under this supervisor, and why it last did."""

    count: int = 0
    reason: str = ""


def failures(home: Home, name: str) -> Failures:
    return Failures(**read_json(home.run / f"{name}.failures"))


class Keeper(threading.Thread):
    def __init__(self, service: Service, ports: Ports) -> None:
        super().__init__(name=service.name, daemon=True)
        self._service = service
        self._home = service.home
        self._ports = ports
        self._leaving = threading.Event()
        self._record: Record | None = None
        self._child: Popen[bytes] | None = None

    def take_over(self) -> None:
        """Adopt what an earlier supervisor left in good order, stop the rest, and settle the ports."""
        service = self._service
        if not service.current():
            service.stop()
        self._record = service.current()
        if self._record:
            self._note(f"adopted as process {self._record.pid}")
        for name in service.port_names if service.wanted() else ():
            (self._ports.keep if self._record else self._ports.choose)(name)

    def leave(self) -> None:
        """Stop the service, for good."""
        self._leaving.set()

    def run(self) -> None:
        restarts = 0
        while not self._leaving.is_set():
            began = time.monotonic()
            try:
                if self._service.wanted():
                    self._watch(self._record or self._start())
            except Exception as error:
                self._report(error)
            try:
                self._clear()
            except Exception as error:
                self._report(error)
            restarts = 0 if time.monotonic() - began > _STEADY_SECONDS else restarts + 1
            self._leaving.wait(_PAUSES[min(restarts, len(_PAUSES) - 1)])
        self._clear()

    def _start(self) -> Record:
        service = self._service
        for name in service.port_names:
            self._ports.choose(name)
        service.prepare()
        # The plan is read first: if a setting changes in between, the process counts as out of date.
        plan = service.plan()
        self._record, self._child = processes.start(self._home, service.name, service.command(), plan)
        self._note(f"started as process {self._record.pid}")
        return self._record

    def _watch(self, record: Record) -> None:
        """Return when the process has died, or should be stopped."""
        service = self._service
        tended = time.monotonic()
        while process := record.find():
            if self._leaving.is_set() or not service.wanted() or service.plan() != record.plan:
                return
            if not record.ready:
                if service.configure(process):
                    record = replace(record, ready=True)
                    processes.write_record(self._home, service.name, record)
            elif time.monotonic() - tended > _TEND_SECONDS:
                service.tend(process)
                tended = time.monotonic()
            self._leaving.wait(0.25 if record.ready else 0.05)
        if not record.ready:
            raise Unavailable(f"it {self._ending()}")
        self._note(self._ending())

    def _clear(self) -> None:
        """Works from memory, so that it also works when the home has been deleted."""
        record, self._record, self._child = self._record, None, None
        if record:
            if not self._service.end(record):
                processes.kill(processes.session(record))
            processes.kill(self._service.leftovers())

    def _ending(self) -> str:
        if self._child is None:
            return "ended"
        status = self._child.wait()
        return f"ended with status {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"

    def _report(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, PerdureError) else repr(error)
        self._note(f"failed: {reason if isinstance(error, PerdureError) else traceback.format_exc()}")
        with suppress(OSError):
            count = failures(self._home, self.name).count + 1
            write_json(self._home.run / f"{self.name}.failures", {"count": count, "reason": reason})

    def _note(self, message: str) -> None:
        # A full disk must not end the supervision.
        with suppress(OSError):
            logs.note(self._home.log("supervisor"), f"{self.name} {message}")
