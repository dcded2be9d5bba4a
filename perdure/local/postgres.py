"""PostgreSQL, never as root. `data/postgres` appears only once the cluster is complete, and is never deleted."""

import os
import shutil
import signal
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from perdure.errors import Unavailable
from perdure.local import processes
from perdure.local.home import Home, sync_folder
from perdure.local.loopback import HOST
from perdure.local.processes import Command
from perdure.local.service import Service

USER = DATABASE = "perdure"
_SSL_REQUEST = struct.pack("!II", 8, 80877103)


class Postgres(Service):
    name = "postgres"
    title = "PostgreSQL"
    port_names = ("postgres",)
    replaced_by = "PERDURE_DATABASE_URL"
    patience = 30

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self._mark = ""

    def prepare(self) -> None:
        if _account():
            _check_reachable(self.home.programs())
        if not self.data.exists():
            self._create()
        _hand_over(self.data)
        # Nothing is using the data, but PostgreSQL would take a zombie or a reused pid for a live owner.
        (self.data / "postmaster.pid").unlink(missing_ok=True)

    def command(self) -> Command:
        settings = (
            f"port={self.port}",
            f"listen_addresses={HOST}",
            "unix_socket_directories=",
            f"cluster_name={self._cluster_name()}",
        )
        return self._in(self.data, "postgres", *(f"--{setting}" for setting in settings))

    def answers(self, process: psutil.Process) -> bool:
        # Root in a container may not list another user's sockets, so PostgreSQL's own file says who has the port.
        with suppress(OSError, ValueError):
            pid, _, _, port, _, _, _, state = (self.data / "postmaster.pid").read_text().splitlines()
            if (int(pid), int(port), state.strip()) == (process.pid, self.port, "ready"):
                with socket.create_connection((HOST, self.port), timeout=3) as connection:
                    connection.sendall(_SSL_REQUEST)
                    return connection.recv(1) in (b"N", b"S")
        return False

    def end(self, record: processes.Record) -> bool:
        # SIGTERM would wait for every client to leave.
        return processes.stop(record, signal.SIGINT, self.patience)

    def leftovers(self) -> list[psutil.Process]:
        """Each backend has a session of its own, and a busy one outlives a killed parent and blocks the next start."""
        name = self._cluster_name()
        owner = (_account() or (os.geteuid(),))[0]
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                args = process.cmdline()
                marked = " ".join(args).startswith(f"postgres: {name}: ") or args[-1:] == [f"--cluster_name={name}"]
                if marked and process.uids().effective == owner:
                    found.append(process)
        return found

    def _cluster_name(self) -> str:
        """Unique to this home, and shown by each backend. Remembered, in case the home is deleted under us."""
        self._mark = self._mark or f"perdure-{self.home.identity()}"
        return self._mark

    def _create(self) -> None:
        draft = self.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        _hand_over(draft)
        access = (f"--username={USER}", "--auth-host=scram-sha-256", "--auth-local=reject")
        text = ("--encoding=UTF8", "--locale=C", "--locale-provider=builtin", "--builtin-locale=C.UTF-8")
        self.run(self._in(draft, "initdb", *access, *text, "--no-instructions"))
        alone = self._in(
            draft, "postgres", "--single", "--exit_on_error=on", "--log_min_error_statement=panic", "postgres"
        )
        password = self.home.read_keys().database_password
        self.run(replace(alone, stdin=f"ALTER ROLE {USER} PASSWORD '{password}'\nCREATE DATABASE {DATABASE}\n"))
        draft.rename(self.data)
        sync_folder(self.home.data)

    def _in(self, folder: Path, program: str, *args: str) -> Command:
        command = self.program(program, *args, cwd=folder)
        account = _account()
        # The child enters the folder while still root. Through this link it needs no right to the folders above.
        data = "/proc/self/cwd" if account and sys.platform == "linux" else str(folder)
        return replace(command, env={**command.env, "PGDATA": data}, account=account)


def _account() -> tuple[int, int] | None:
    """The user and group to switch to, if we are root."""
    if os.geteuid() != 0:
        return None
    import pwd

    with suppress(KeyError):
        nobody = pwd.getpwnam("nobody")
        return nobody.pw_uid, nobody.pw_gid
    raise Unavailable('PostgreSQL cannot run as root, and there is no user "nobody". Add one, or run as another user')


def _hand_over(folder: Path) -> None:
    """Give the data to the account that will use it: a restored copy belongs to whoever made it."""
    if (account := _account()) and folder.stat().st_uid != account[0]:
        for path in (*folder.rglob("*"), folder):
            os.chown(path, *account, follow_symlinks=False)
    folder.chmod(0o700)


def _check_reachable(programs: Path) -> None:
    for folder in programs.resolve().parents:
        if not folder.stat().st_mode & 0o001:
            raise Unavailable(
                f'it runs as "nobody", who cannot enter {folder} to reach {programs}. '
                "Set PERDURE_CACHE to a folder that every user can read"
            )
