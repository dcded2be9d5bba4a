import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from perdure.local import Installation
from perdure.local.environment import SETTINGS


@pytest.fixture(autouse=True)
def no_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="package")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Installation]:
    """Its home has an awkward name, below a folder that only its owner may enter."""
    private = tmp_path_factory.mktemp("private")
    private.chmod(0o700)
    installation = Installation(private / "Ada's home #1")
    yield installation
    installation.down()


@pytest.fixture
def stack(shared: Installation) -> Installation:
    """The shared installation, healthy whatever the last test did to it."""
    shared.up()
    return shared


@pytest.fixture
def fresh(tmp_path: Path) -> Iterator[Callable[[str], Installation]]:
    with ExitStack() as cleanup:

        def make(name: str) -> Installation:
            installation = Installation(tmp_path / name)
            cleanup.callback(installation.down)
            return installation

        yield make


@pytest.fixture
def public_folder() -> Iterator[Path]:
    """Unlike `tmp_path`, other users can enter it."""
    folder = Path(tempfile.mkdtemp(prefix="perdure-test-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)  # A failed download may still be removing its own files.
