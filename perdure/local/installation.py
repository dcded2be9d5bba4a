"""One installation, as commands see it. `up` and `down` take turns under a lock; reading the status needs none."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from perdure.errors import Unavailable
from perdure.local import environment, logs, processes, programs, stack
from perdure.local.home import Home, default_home, write_json
from perdure.local.keeper import failures
from perdure.local.loopback import HOST
from perdure.local.processes import Command, Record
from perdure.local.service import Service
from perdure.local.vault import Vault

START_SECONDS = 120
START_ATTEMPTS = 3
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Status:
    """Addresses are those last used, and empty if there are none. Trust them only while `running` is true."""

    running: bool
    url: str
    temporal_address: str
    temporal_ui: str
    database_url: str = field(repr=False)
    vault_url: str
    home: str
    pids: dict[str, int | None]


def _to_stderr(message: str) -> None:
    sys.stderr.write(f"{message}\n")


class Installation:
    def __init__(self, home: Path | None = None) -> None:
        self.home = (home or default_home()).expanduser().resolve()
        self._home = Home(self.home)
        self.logs = self._home.logs

    def up(self, *, say: Callable[[str], None] = _to_stderr) -> Status:
        """Install and start whatever is missing, and return once all is healthy.

        If that fails, what this call started is stopped again, and settings that it changed are put back.
        """
        if sys.platform == "win32":
            raise Unavailable("`perdure up` does not run on Windows. Use it inside WSL 2.")
        before = self._home.settings()
        requested = environment.requested_settings(self._home)
        if requested == before and (status := self.status()).running:
            Vault(self._home).update_policy()
            return status
        while True:
            with self._turn():
                started = self._launch(say)
            try:
                if self._await_health():
                    Vault(self._home).update_policy()
                    return self._describe(running=True)
                if started:
                    raise self._failure("supervisor", "The supervisor", "it ended")
            except Unavailable:
                self._undo(started, requested, before)
                raise

    def down(self) -> bool:
        """Stop every process, keeping all data. Says whether anything was running."""
        if not self._home.run.is_dir():
            return False
        with self._turn():
            return self._stop()

    def wait(self) -> None:
        """Block until the supervisor has exited."""
        while self._supervisor():
            time.sleep(0.2)

    def status(self) -> Status:
        return self._describe(running=self._unhealthy() is None and self._supervisor() is not None)

    def token(self) -> str:
        """The owner's API key."""
        return self._home.read_keys().owner_key

    def vault_root_token(self) -> str | None:
        """None if the stack uses a Vault of the user's own."""
        vault = Vault(self._home)
        return vault.root_token() if vault.wanted() else None

    def server_env(self) -> dict[str, str]:
        """The variables with which another server or worker reaches the same services."""
        return environment.server_env(self._home)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        from filelock import FileLock

        try:
            self._home.create()
            lock = FileLock(self._home.run / "control.lock", mode=0o600).acquire()
        except OSError as error:
            raise Unavailable(f"Cannot use {self.home}: {error}. Set PERDURE_HOME to another folder.") from error
        with lock:
            yield

    def _launch(self, say: Callable[[str], None]) -> Record | None:
        """Pass on the settings, and start a supervisor unless there is one. Returns the one it started."""
        home = self._home
        settings = environment.requested_settings(home)
        home.create_keys()
        needs_programs = any(service.replaced_by not in {None, *settings} for service in stack.services(home))
        if needs_programs and not (self._supervisor() and programs.is_whole(home.programs())):
            write_json(home.programs_file, {"folder": str(programs.install(say))})
        if self._supervisor():
            if settings != home.settings():
                say("Restarting the server with the new settings")
                write_json(home.settings_file, settings)
            return None
        write_json(home.settings_file, settings)
        for stale in home.run.glob("*.failures"):
            stale.unlink()
        say(f"Starting Perdure in {self.home}")
        command = Command([sys.executable, "-m", "perdure.local.supervisor", self.home], home.run, os.environ)
        return processes.start(home, "supervisor", command)[0]

    def _await_health(self) -> bool:
        """False if the supervisor ends first."""
        services = stack.services(self._home)
        earlier = {service.name: failures(self._home, service.name).count for service in services}
        deadline = time.monotonic() + START_SECONDS
        while self._supervisor():
            if (unhealthy := self._unhealthy()) is None:
                return self._supervisor() is not None
            for service in services:
                failed = failures(self._home, service.name)
                if failed.count - earlier[service.name] >= START_ATTEMPTS:
                    raise self._failure(service.name, service.title, failed.reason)
            if time.monotonic() > deadline:
                raise self._failure(unhealthy.name, unhealthy.title, f"it was not healthy after {START_SECONDS} s")
            time.sleep(0.05)
        return False

    def _undo(self, started: Record | None, requested: dict[str, str], before: dict[str, str]) -> None:
        """Leaves alone whatever another caller has changed since."""
        with self._turn():
            if started and processes.read_record(self._home, "supervisor") == started:
                self._stop()
            elif self._home.settings() == requested:
                write_json(self._home.settings_file, before)

    def _stop(self) -> bool:
        record = processes.read_record(self._home, "supervisor")
        stopped = record is not None and processes.stop(record, signal.SIGTERM, _STOP_SECONDS)
        stopped |= stack.stop_all(self._home)
        processes.forget(self._home, "supervisor")
        self._home.settings_file.unlink(missing_ok=True)
        return stopped

    def _supervisor(self) -> Record | None:
        record = processes.read_record(self._home, "supervisor")
        return record if record and record.find() else None

    def _unhealthy(self) -> Service | None:
        wanted = [service for service in stack.services(self._home) if service.wanted()]
        # Reading records is cheaper than asking, which matters while the services compete for the processor.
        waiting = next((service for service in wanted if not service.current()), None)
        return waiting or next((service for service in wanted if not service.healthy()), None)

    def _describe(self, *, running: bool) -> Status:
        env = self.server_env() if self._home.has_keys() else {}
        port = self._home.ports().get("server")
        pids: dict[str, int | None] = {}
        for name in ("server", "temporal", "postgres", "vault", "supervisor"):
            record = processes.read_record(self._home, name)
            pids[name] = record.pid if record and record.find() else None
        return Status(
            running=running,
            url=f"http://{HOST}:{port}" if port else "",
            temporal_address=env.get("PERDURE_TEMPORAL_ADDRESS", ""),
            temporal_ui=env.get("PERDURE_TEMPORAL_UI", ""),
            database_url=env.get("PERDURE_DATABASE_URL", ""),
            vault_url=env.get("PERDURE_VAULT_URL", ""),
            home=str(self.home),
            pids=pids,
        )

    def _failure(self, name: str, title: str, reason: str) -> Unavailable:
        log = self._home.log(name)
        lines = "".join(f"\n  {line}" for line in logs.last_lines(log)) or " (empty)"
        return Unavailable(f"{title} did not start: {reason.rstrip('.')}.\nThe end of {log}:{lines}")
