"""Temporal's single-process server on a SQLite file, which is deleted only if its first set-up was cut short."""

import json
import subprocess
from contextlib import closing
from urllib.parse import quote

import psutil

from perdure.errors import Unavailable
from perdure.local import loopback
from perdure.local.home import Home
from perdure.local.loopback import HOST
from perdure.local.processes import Command
from perdure.local.service import Service
from perdure.settings import encrypts_history

RETENTION_SECONDS = 30 * 24 * 3600

_DYNAMIC_CONFIG = {
    "history.transferProcessorMaxPollRPS": 10000,
    "system.enableActivityEagerExecution": True,
    "frontend.enableServerVersionCheck": False,
    # By default no timer fires sooner than a second after it is set, and timers are read 20 times a second.
    "history.timerProcessorMaxTimeShift": "10ms",
    "history.timerProcessorMaxPollRPS": 200,
}


class Temporal(Service):
    name = "temporal"
    title = "Temporal"
    port_names = ("temporal", "temporal_ui")
    replaced_by = "PERDURE_TEMPORAL_ADDRESS"
    patience = 5

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self._database = self.data / "temporal.db"
        self._finished = self.data / "finished"

    def prepare(self) -> None:
        self.data.mkdir(mode=0o700, exist_ok=True)
        # Temporal creates its tables only when the file is missing, so it never mends a half-made one.
        if not self._finished.exists() and self._database.exists() and not self._has_namespace():
            for suffix in ("-journal", "-wal", "-shm", ""):
                (self.data / f"{self._database.name}{suffix}").unlink(missing_ok=True)

    def command(self) -> Command:
        return self.program(
            "temporal",
            "server",
            "start-dev",
            f"--ip={HOST}",
            f"--port={self.port}",
            f"--ui-port={self.home.ports()['temporal_ui']}",
            f"--namespace={self._namespace()}",
            # Relative, because the path becomes part of a URL, where "?", "#" and "%" mean something else.
            f"--db-filename={self._database.name}",
            "--sqlite-pragma=journal_mode=WAL",
            "--sqlite-pragma=synchronous=FULL",
            *self._codec_options(),
            *(f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in _DYNAMIC_CONFIG.items()),
        )

    def depends_on(self) -> object:
        return super().depends_on(), self._namespace(), *self._codec_options()

    def answers(self, process: psutil.Process) -> bool:
        return self._retention(process) is not None

    def configure(self, process: psutil.Process) -> bool:
        if (retention := self._retention(process)) is None:
            return False
        self._finished.touch()
        if retention < RETENTION_SECONDS:
            target = (f"--address={HOST}:{self.port}", f"--namespace={self._namespace()}", "--command-timeout=20s")
            update = self.program("temporal", "operator", "namespace", "update", *target)
            done = subprocess.run(
                [*update.args, f"--retention={RETENTION_SECONDS}s"], env=update.env, capture_output=True, text=True
            )
            if done.returncode:
                raise Unavailable(f"its retention could not be set: {done.stderr.strip()}")
        return True

    def _codec_options(self) -> list[str]:
        """Only with encryption: a UI that has a codec sends no signal for someone who is not signed in to it."""
        if not encrypts_history(self.home.settings()):
            return []
        return [f"--ui-codec-endpoint=http://{HOST}:{self.home.ports().get('server')}/api/v1/codec"]

    def _namespace(self) -> str:
        return self.home.settings().get("PERDURE_TEMPORAL_NAMESPACE", "default")

    def _retention(self, process: psutil.Process) -> float | None:
        """Asked of the UI, which asks the server, so an answer shows that both work."""
        if not loopback.listens(process, self.port):
            return None
        path = f"/api/v1/namespaces/{quote(self._namespace(), safe='')}"
        status, reply = loopback.request(process, self.home.ports()["temporal_ui"], "GET", path)
        if status != 200:
            return None
        return float(json.loads(reply)["config"]["workflowExecutionRetentionTtl"].removesuffix("s"))

    def _has_namespace(self) -> bool:
        """Namespaces are written after the last table, and before any workflow."""
        import sqlite3

        with closing(sqlite3.connect(self._database)) as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'namespaces'").fetchone():
                return False
            return database.execute("SELECT 1 FROM namespaces").fetchone() is not None
