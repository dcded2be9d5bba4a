"""Only our own processes are signalled or spoken to, and none of them escapes."""

import os
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from perdure.local import loopback, processes
from perdure.local.home import Home
from perdure.local.ports import Ports
from perdure.local.processes import Command
from tests.local.stacks import alive, eventually


@pytest.fixture
def installation(fresh):
    return fresh("home")


@pytest.fixture
def home(installation):
    home = Home(installation.home)
    home.create()
    return home


def shell(home, script):
    return Command(["sh", "-c", script], home.run, os.environ)


def test_a_reused_process_id_is_left_alone(installation, home):
    record, bystander = processes.start(home, "vault", shell(home, "exec sleep 60"))
    try:
        processes.write_record(home, "vault", replace(record, started="an earlier time"))

        assert installation.status().pids["vault"] is None
        assert not installation.down()
        assert record.find()
    finally:
        bystander.kill()


def test_a_zombie_counts_as_dead(installation, home, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "wait", lambda self: None)
    record, child = processes.start(home, "vault", shell(home, "exit"))
    eventually(lambda: psutil.Process(record.pid).status() == psutil.STATUS_ZOMBIE)

    assert installation.status().pids["vault"] is None
    assert child.poll() == 0


def test_a_program_never_runs_if_its_starter_dies_before_recording_it(home):
    starter = """
import os, pathlib, sys
from perdure.local import home, processes
processes.write_record = lambda _home, _name, record: (print(record.pid, flush=True), os._exit(0))
folder = pathlib.Path(sys.argv[1])
processes.start(home.Home(folder), "vault", processes.Command(["touch", "ran"], folder, os.environ))
"""
    pid = int(subprocess.check_output([sys.executable, "-c", starter, home.path]))

    eventually(lambda: not alive([process for process in psutil.process_iter() if process.pid == pid]))
    assert not (home.path / "ran").exists()


def test_down_ends_what_a_killed_server_had_started(installation, home):
    record, server = processes.start(home, "server", shell(home, "sleep 60 & wait"))
    eventually(psutil.Process(record.pid).children)
    children = psutil.Process(record.pid).children()
    server.kill()
    server.wait()

    assert installation.down()
    assert alive(children) == []


def test_nothing_is_sent_to_a_port_that_another_process_holds(home):
    record, ours = processes.start(home, "vault", shell(home, "exec sleep 60"))
    try:
        with socket.create_server(("127.0.0.1", 0)) as stranger:
            stranger.setblocking(False)

            assert loopback.request(record.find(), stranger.getsockname()[1], "GET", "/") == (0, b"")
            with pytest.raises(BlockingIOError):
                stranger.accept()
    finally:
        ours.kill()


def test_a_chosen_port_is_kept_from_others_before_anything_listens_on_it(home, tmp_path):
    other = Home(tmp_path / "other")
    other.create()
    first, second = Ports(home), Ports(other)
    first.choose("vault")
    chosen = home.ports()
    other.ports_file.write_bytes(home.ports_file.read_bytes())

    second.choose("vault")
    first.choose("vault")

    assert home.ports() == chosen != other.ports()
