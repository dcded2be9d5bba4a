"""The files of one installation. Each is private and replaced whole, so a crash never leaves half of one."""

import json
import os
import secrets
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perdure.errors import PerdureError, Unavailable


@dataclass(frozen=True, repr=False)
class Keys:
    """Chosen before any service starts, so that the server need not wait for the others."""

    owner_key: str
    database_password: str
    vault_token: str


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = path / "data"
        self.keys = path / "keys"
        self.logs = path / "logs"
        self.run = path / "run"
        self.ports_file = path / "ports.json"
        self.settings_file = self.run / "settings.json"
        self.programs_file = self.run / "programs.json"
        self._keys_file = self.keys / "server.json"

    def create(self) -> None:
        for folder in (self.path, self.data, self.keys, self.logs, self.run):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def identity(self) -> str:
        """The same for this folder under any name, and different for a copy of it."""
        found = self.path.stat()
        return f"{found.st_dev:x}-{found.st_ino:x}"

    def has_keys(self) -> bool:
        return self._keys_file.exists()

    def create_keys(self) -> None:
        if self.has_keys():
            return
        if (self.data / "postgres").exists() or (self.data / "vault").exists():
            raise Unavailable(
                f"{self._keys_file} is missing, and the data beside it needs it. Restore it from a backup."
            )
        keys = Keys("pd_" + secrets.token_urlsafe(32), secrets.token_hex(24), secrets.token_hex(24))
        write_json(self._keys_file, asdict(keys))

    def read_keys(self) -> Keys:
        if not (stored := read_json(self._keys_file)):
            raise PerdureError(f"There is no installation in {self.path} yet. Run `perdure up`.", code="not-installed")
        return Keys(**stored)

    def ports(self) -> dict[str, int]:
        return read_json(self.ports_file)

    def settings(self) -> dict[str, str]:
        """The user's own PERDURE_* variables, which hold until `down`."""
        return read_json(self.settings_file)

    def programs(self) -> Path:
        return Path(read_json(self.programs_file)["folder"])

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def default_home() -> Path:
    if chosen := os.environ.get("PERDURE_HOME"):
        return Path(chosen)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "perdure"


def read_json(path: Path) -> dict[str, Any]:
    """A missing file reads as empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except PermissionError as error:
        raise Unavailable(f"{path} belongs to another user. Run as that user, or set PERDURE_HOME.") from error
    except (TypeError, ValueError) as error:
        raise Unavailable(f"{path} is damaged. Restore it from a backup.") from error


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Replace a file with one of mode 600, and return once it is on disk."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump(value, file, indent=2)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
