"""An installation that exists for one trial or measurement."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.local import Installation


@contextmanager
def throwaway() -> Iterator[Installation]:
    """Repoints this process's environment for good: whatever it named is the user's own, and must not be touched."""
    for name in [name for name in os.environ if name.startswith("PERDURE_") and name != "PERDURE_CACHE"]:
        del os.environ[name]
    os.environ.update(PERDURE_HOME=tempfile.mkdtemp(prefix="perdure-throwaway-"), PERDURE_ALLOW_HOSTS="127.0.0.1")
    installation = Installation()
    try:
        yield installation
    finally:
        installation.down()
        shutil.rmtree(installation.home, ignore_errors=True)
