"""Where the programs live: one folder for each set of pins, shared by installations, and used only when whole."""

import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from perdure.errors import Unavailable
from perdure.local.pins import PINS, VERSIONS
from perdure.settings import cache_folder


def is_whole(folder: Path) -> bool:
    return os.access(folder / "installed", os.F_OK)


def install(say: Callable[[str], None]) -> Path:
    """Return the folder that holds `bin/temporal` and the others, downloading them if need be."""
    pins = PINS.read_text() if (sys.platform, platform.machine()) == ("linux", "x86_64") else None
    digest = hashlib.sha256((pins or f"{platform.machine()} {VERSIONS}").encode()).hexdigest()
    cache = cache_folder()
    folder = cache / f"programs-{digest[:12]}"
    if is_whole(folder):
        return folder

    from filelock import FileLock

    from perdure.local.download import download

    umask = os.umask(0o022)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        say(f"Installing Temporal, PostgreSQL and Vault into {cache}")
        with FileLock(cache / "install.lock"):
            if not is_whole(folder):
                # The folder's path is written into the programs, so it cannot be built elsewhere and renamed.
                for unfinished in (folder, *cache.glob("packages/.*-*-*")):
                    shutil.rmtree(unfinished, ignore_errors=True)
                download(pins, folder, cache)
                (folder / "installed").touch()
    except OSError as error:
        raise Unavailable(f"Could not install into {cache}: {error}. Set PERDURE_CACHE to another folder.") from error
    finally:
        os.umask(umask)
    return folder
