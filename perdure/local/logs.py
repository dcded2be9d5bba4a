"""Log files of bounded size. Processes append to them directly, so they keep logging if the supervisor dies."""

import os
import time
from pathlib import Path
from typing import BinaryIO

MAX_BYTES = 5 * 1024 * 1024


def open_for_append(log: Path) -> BinaryIO:
    return os.fdopen(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", buffering=0)


def note(log: Path, message: str) -> None:
    with open_for_append(log) as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode())


def rotate(log: Path) -> None:
    """Move the end of an oversized log to `NAME.log.1`, emptying it in place because its writer holds it open."""
    if not log.exists() or log.stat().st_size <= MAX_BYTES:
        return
    older = log.with_suffix(".log.1")
    older.unlink(missing_ok=True)
    with open_for_append(older) as file:
        file.write(_end(log, MAX_BYTES))
    os.truncate(log, 0)


def last_lines(log: Path, count: int = 15) -> list[str]:
    return _end(log, 8192).decode(errors="replace").splitlines()[-count:] if log.exists() else []


def _end(log: Path, size: int) -> bytes:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - size))
        return file.read(size)
