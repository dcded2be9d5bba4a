"""What the supervisor needs to know about a service. All state is in the home, so any process can check or stop one."""

import hashlib
import signal
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import psutil

from perdure.errors import Unavailable
from perdure.local import processes
from perdure.local.home import Home
from perdure.local.processes import Command


class Service(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    port_names: ClassVar[tuple[str, ...]]
    replaced_by: ClassVar[str | None] = None
    """The variable with which a user names a service of their own."""
    patience: ClassVar[float] = 10
    """Seconds between asking it to stop and killing it."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.data = home.data / self.name

    @abstractmethod
    def command(self) -> Command: ...

    @abstractmethod
    def answers(self, process: psutil.Process) -> bool:
        """Whether this very process is fit for use now."""

    def prepare(self) -> None:  # noqa: B027
        """Create or repair the data. Called before each start, when nothing is using it."""

    def configure(self, process: psutil.Process) -> bool:
        """Finish setting up a started process. Called until it returns true, so it must be safe to repeat."""
        return self.answers(process)

    def tend(self, process: psutil.Process) -> None:  # noqa: B027
        """Called now and then while it runs."""

    def leftovers(self) -> list[psutil.Process]:
        """Processes of this service that have left its session."""
        return []

    def depends_on(self) -> object:
        """The settings whose change calls for a restart."""
        return str(self.home.programs())

    @property
    def port(self) -> int:
        return self.home.ports()[self.name]

    def wanted(self) -> bool:
        return self.replaced_by not in self.home.settings()

    def plan(self) -> str:
        ports = self.home.ports()
        settings = (self.depends_on(), [ports.get(name) for name in self.port_names])
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def current(self) -> processes.Record | None:
        """The running process, if it was fully set up and has today's settings."""
        record = processes.read_record(self.home, self.name)
        return record if record and record.ready and record.plan == self.plan() and record.find() else None

    def healthy(self) -> bool:
        record = self.current()
        process = record.find() if record else None
        return process is not None and self.answers(process)

    def stop(self) -> bool:
        """End it and all that it left behind. Says whether anything was running."""
        stopped = False
        if record := processes.read_record(self.home, self.name):
            stopped = self.end(record) or processes.kill(processes.strays(self.home, record))
        stopped |= processes.kill(self.leftovers())
        processes.forget(self.home, self.name)
        return stopped

    def end(self, record: processes.Record) -> bool:
        return processes.stop(record, signal.SIGTERM, self.patience)

    def program(self, name: str, *args: str | Path, cwd: Path | None = None) -> Command:
        """A pinned program, shielded from the user's proxies and PG*, VAULT_* and TEMPORAL_* variables."""
        folder = cwd or self.data
        env = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}
        return Command([self.home.programs() / "bin" / name, *args], folder, env)

    def run(self, command: Command) -> None:
        """Run a set-up step in the service's place, where `stop` finds it after a crash."""
        _, child = processes.start(self.home, self.name, command)
        if status := child.wait():
            raise Unavailable(f"{Path(command.args[0]).name} ended with status {status}")
