"""The first `up`: installing, racing, being interrupted, and not being root."""

import json
import os
import pwd
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest

import perdure
from perdure.errors import PerdureError, Unavailable
from perdure.local import Installation, programs
from perdure.local.pins import PINS, VERSIONS
from tests.local.stacks import (
    SERVICES,
    addresses,
    alive,
    assert_kept,
    dead_proxy,
    eventually,
    family,
    kill,
    store_everywhere,
    up_in_another_process,
)


def test_before_the_first_up_there_is_nothing_and_asking_creates_nothing(fresh):
    installation = fresh("home")

    assert not installation.status().running
    assert not installation.down()
    with pytest.raises(PerdureError, match="perdure up"):
        installation.token()
    assert not installation.home.exists()


def test_asking_for_the_status_loads_no_heavy_package(fresh):
    code = "import sys, perdure.local as local; local.Installation().status(); print(*sys.modules)"
    env = os.environ | {"PERDURE_HOME": str(fresh("home").home)}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()

    assert not {"rattler", "hvac", "temporalio", "asyncpg", "rich", "filelock"} & set(loaded)


def test_windows_is_told_what_to_do(fresh, monkeypatch):
    installation = fresh("home")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(Unavailable, match="WSL"):
            installation.up()


def test_the_exact_pins_agree_with_the_versions_for_other_platforms():
    for version in VERSIONS:
        assert f"linux-64/{version.replace(' ==', '-')}-" in PINS.read_text()


def test_a_failed_download_is_explained(fresh, public_folder, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE", str(public_folder))
    with dead_proxy() as proxy:
        for name, value in proxy.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(Unavailable, match="Could not download"):
            fresh("home").up()


def test_an_interrupted_install_is_done_again(public_folder, monkeypatch, capfd):
    name = programs.install(lambda _: None).name
    (public_folder / "packages").symlink_to(programs.cache_folder() / "packages")
    (public_folder / name / "bin").mkdir(parents=True)
    (public_folder / name / "bin/vault").write_text("half")
    monkeypatch.setenv("PERDURE_CACHE", str(public_folder))

    folder = programs.install(lambda _: None)

    printed = capfd.readouterr()
    assert printed.out == ""
    assert "Downloaded" in printed.err
    assert "\x1b" not in printed.err
    assert subprocess.check_output([folder / "bin/vault", "version"], text=True).startswith("Vault v")


def test_simultaneous_starts_share_a_home_and_keep_out_of_another(fresh):
    one, other = fresh("one"), fresh("other")

    callers = [up_in_another_process(installation) for installation in (one, one, other)]
    # Reading to the end also shows that no service holds the callers' pipes.
    outputs = [caller.communicate() for caller in callers]

    assert [caller.returncode for caller in callers] == [0, 0, 0], outputs
    assert [out for out, _ in outputs] == [f"{i.status().pids['supervisor']}\n" for i in (one, one, other)]
    assert not set(addresses(one.status())) & set(addresses(other.status()))

    doomed = family(other.status())
    other.home.rename(other.home.with_name("gone"))
    shutil.rmtree(other.home.with_name("gone"), ignore_errors=True)
    eventually(lambda: not alive(doomed))
    assert one.status().running


async def test_a_first_start_that_was_killed_is_repaired(fresh):
    installation = fresh("home")
    data = installation.home / "data"
    caller = up_in_another_process(installation)
    try:
        eventually((data / "postgres.new/PG_VERSION").exists)
        eventually((installation.home / "keys/vault.json").exists)
    finally:
        caller.kill()
        caller.communicate()
    kill(installation.status(), "supervisor")
    kill(installation.status(), *SERVICES)
    # The other two moments are too brief to hit, so their traces are laid by hand: Vault is initialised but its key
    # was not saved, and Temporal has made only its first table.
    (installation.home / "keys/vault.json").unlink()
    (data / "vault/unfinished").touch()
    shutil.rmtree(data / "temporal")
    (data / "temporal").mkdir()
    with closing(sqlite3.connect(data / "temporal/temporal.db")) as database:
        database.execute("CREATE TABLE namespaces (id)")

    installation.up()

    await assert_kept(installation, await store_everywhere(installation))


AS_A_USER = """
import json, psutil
from perdure.local import Installation
installation = Installation()
try:
    pids = installation.up().pids
    print(json.dumps([str(installation.home), [psutil.Process(pid).uids().real for pid in pids.values()]]))
finally:
    installation.down()
"""


def test_an_ordinary_user_can_run_it(public_folder):
    """As root, this switches to `nobody`, with a copy of whatever that user could not reach."""

    def reachable(folder: Path) -> Path:
        if os.geteuid() != 0 or all(path.stat().st_mode & 0o001 for path in (folder, *folder.parents)):
            return folder
        unneeded = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
        return shutil.copytree(folder, public_folder / "copies" / folder.name, symlinks=True, ignore=unneeded)

    programs.install(lambda _: None)
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    switch = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
    home = public_folder / "user"
    home.mkdir()
    os.chown(home, user.pw_uid, -1)
    python = reachable(Path(sys.base_prefix).resolve())
    packages = reachable(Path(sysconfig.get_path("purelib")))
    source = reachable(Path(perdure.__file__).parent).parent
    env = {
        "HOME": str(home),
        "PERDURE_CACHE": str(programs.cache_folder()),
        "PYTHONPATH": os.pathsep.join(
            [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(source), str(packages)]
        ),
        "LD_LIBRARY_PATH": str(python / "lib"),
    }
    command = [python / f"bin/python{sysconfig.get_python_version()}", "-c", AS_A_USER]

    try:
        done = subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, **switch)
    finally:
        left_running = Installation(home / ".local/share/perdure").down()

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [str(home.resolve() / ".local/share/perdure"), [user.pw_uid] * 5]
    assert not left_running
