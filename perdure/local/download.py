"""Fetches packages from conda-forge, each checked against its hash. Progress goes to standard error only."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler
from rattler import exceptions
from rattler.install import InstallerReporter
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

from perdure.errors import Unavailable
from perdure.local.pins import PINS, VERSIONS

_CHANNEL = "conda-forge"


def download(pins: str | None, folder: Path, cache: Path) -> None:
    """Install exactly the pinned packages or, without a list, whatever `VERSIONS` needs on this platform."""
    try:
        _run(_install(pins, folder, cache))
    except exceptions.SolverError as error:
        raise Unavailable(
            f"conda-forge lacks a package for this platform: {error}\nRun the services yourself, and set "
            "PERDURE_TEMPORAL_ADDRESS, PERDURE_DATABASE_URL, PERDURE_VAULT_URL and PERDURE_VAULT_TOKEN."
        ) from error
    except (exceptions.InstallerError, exceptions.GatewayError, exceptions.IoError) as error:
        raise Unavailable(
            f"Could not download Temporal, PostgreSQL and Vault from conda-forge: {error}\n"
            f"Check the network, HTTPS_PROXY and the free space in {cache}, then run `perdure up` again."
        ) from error


def _run(work: Coroutine[object, object, None]) -> None:
    """On this thread, where Ctrl-C cancels it, unless the caller is running an event loop here."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(work)
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, work).result()


async def _install(pins: str | None, folder: Path, cache: Path) -> None:
    records = _read(pins) if pins else await _solve(cache)
    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    columns = ("Downloading", BarColumn(), DownloadColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        reporter = _Reporter(records, bar)  # type: ignore[abstract]  # The protocol's empty methods are its defaults.
        await rattler.install(records, folder, cache_dir=cache / "packages", reporter=reporter)


async def _solve(cache: Path) -> list[rattler.RepoDataRecord]:
    gateway = rattler.Gateway(cache_dir=cache / "index")
    return await rattler.solve([_CHANNEL], VERSIONS, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect())


def _read(pins: str) -> list[rattler.RepoDataRecord]:
    base = rattler.Channel(_CHANNEL).base_url
    records = []
    for line in pins.splitlines():
        if line.startswith("#"):
            continue
        path, number, size, sha256 = line.split()
        subdir, file = path.split("/")
        name, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
        package = rattler.PackageRecord(
            name, version, rattler.BuildString(build), int(number), subdir, sha256=bytes.fromhex(sha256), size=int(size)
        )
        records.append(rattler.RepoDataRecord(package, file, base + path, base))
    return records


class _Reporter(InstallerReporter):
    """Adds up the bytes of all packages: a bar on a terminal, else a line for each quarter."""

    def __init__(self, records: list[rattler.RepoDataRecord], bar: Progress) -> None:
        self._names = [record.name.normalized for record in records]
        self._sizes = [record.size or 0 for record in records]
        self._done = [0] * len(records)
        self._quarters = 0
        self._lock = threading.Lock()
        self._bar = bar
        self._task = bar.add_task("", total=sum(self._sizes))

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self._names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._advance(download_idx, progress)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._advance(cache_entry, self._sizes[cache_entry])

    def _advance(self, package: int, size: int) -> None:
        with self._lock:
            self._done[package] = size
            done, total = sum(self._done), sum(self._sizes)
            self._bar.update(self._task, completed=done)
            if self._bar.disable and (quarters := 4 * done // max(total, 1)) > self._quarters:
                self._quarters = quarters
                sys.stderr.write(f"Downloaded {done / 1e6:.0f} of {total / 1e6:.0f} MB\n")


def _rewrite_pins() -> None:
    with TemporaryDirectory() as cache:
        records = sorted(asyncio.run(_solve(Path(cache))), key=lambda record: record.name.normalized)
    heading = [line for line in PINS.read_text().splitlines() if line.startswith("#")]
    rows = [f"{r.subdir}/{r.file_name} {r.build_number} {r.size} {(r.sha256 or b'').hex()}" for r in records]
    PINS.write_text("\n".join([*heading, *rows, ""]))


if __name__ == "__main__":
    _rewrite_pins()
