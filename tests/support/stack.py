"""A real installation, and users of it."""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import asyncpg
import httpx2
import psutil
from temporalio.client import Client

from perdure.client.api import Api
from perdure.graph.reading import read
from perdure.local import Installation, processes
from perdure.local.home import Home
from perdure.workflows.payloads import CONVERTER

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "tests" / "plugin"


def eventually(check, seconds=60):
    """The first true value that `check` gives."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.03)
    return value


def unique(name):
    """Users' names are shared by all workspaces, and so by all tests."""
    return f"{name}-{secrets.token_hex(4)}"


def graph(text, **parts):
    """A graph from YAML without its first two lines, in which `$name` stands for a part."""
    for name, value in parts.items():
        text = text.replace(f"${name}", json.dumps(value))
    document = read(text.encode())
    assert not document.problems
    return {"format": 1, "name": "test", **document.data}


class Stack:
    def __init__(self, home):
        self.installation = Installation(home)
        self.env = {
            name: value for name, value in os.environ.items() if name == "PERDURE_CACHE" or "PERDURE" not in name
        }
        self.env |= {"PERDURE_HOME": str(home), "PERDURE_ALLOW_HOSTS": "127.0.0.1", "PYTHONPATH": str(PLUGIN)}

    def up(self):
        with mock.patch.dict(os.environ, self.env, clear=True):
            self.status = self.installation.up(say=lambda _: None)

    def kill(self, *names, wait=True):
        """kill -9, then wait until the supervisor has all healthy again."""
        pids = {name: self.installation.status().pids[name] for name in names}
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: all(self.installation.status().pids[name] != pid for name, pid in pids.items()))
        if wait:
            self.up()

    @contextmanager
    def frozen(self, name):
        pid = processes.read_record(Home(self.installation.home), name).find().pid
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    @contextmanager
    def process(self, *args, env=None, cwd=None, **settings):
        """A further `perdure` process on these services, with settings of its own."""
        env = (
            (env or self.env)
            | self.installation.server_env()
            | {f"PERDURE_{k.upper()}": v for k, v in settings.items()}
        )
        with tempfile.NamedTemporaryFile() as log:
            child = subprocess.Popen([sys.executable, "-m", "perdure", *args], env=env, cwd=cwd, stdout=log, stderr=log)
            try:
                eventually(lambda: child.poll() is not None or "Ready" in Path(log.name).read_text())
                assert child.poll() is None, Path(log.name).read_text()
                yield child
            finally:
                child.terminate()
                child.wait(60)

    @contextmanager
    def replaced_server(self, meanwhile=lambda: None, **options):
        """Kills the server, and runs another in its place while the supervisor sleeps."""
        server = psutil.Process(self.installation.status().pids["server"])
        with self.frozen("supervisor"):
            server.kill()
            eventually(lambda: server.status() == psutil.STATUS_ZOMBIE and server.num_threads() == 1)
            meanwhile()
            with self.process("server", f"--port={httpx2.URL(self.status.url).port}", **options):
                yield

    @contextmanager
    def second_api(self, **settings):
        """Gives its URL."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with self.process("server", "--no-worker", f"--port={port}", **settings):
            yield f"http://127.0.0.1:{port}"

    def traces(self, user):
        """All that is kept of a user's ended runs, as text: the tables, Temporal's histories and the logs."""
        tables = self.sql("SELECT table_name FROM information_schema.columns WHERE column_name = 'workspace_id'")
        rows = [self.sql(f"SELECT * FROM {table} WHERE workspace_id = $1", user.workspace) for [table] in tables]
        events = [e.SerializeToString() for run in user.items("/runs") for h in self.histories(run) for e in h.events]
        logs = [path.read_bytes() for path in self.installation.home.rglob("*.log")]
        assert events
        assert logs
        return str([rows, events, logs])

    def operator(self):
        return User(self, None, self.installation.token())

    def user(self, name="ada", tier=None, overage=None):
        """The owner of a new workspace, which by default keeps its own books and has no limit."""
        with closing(self.operator()) as operator:
            terms = {"name": secrets.token_hex(8), "owner": name, "tier": tier, "overage": overage}
            made = operator.post("/workspaces", terms)
        user = User(self, self.sql("SELECT id FROM workspaces WHERE name = $1", made["name"])[0][0], made["key"])
        user.workspace_name, user.invitation = made["name"], made["invitation"]
        return user

    def sql(self, query, *args):
        async def fetch():
            connection = await asyncpg.connect(self.status.database_url)
            try:
                return [tuple(row) for row in await connection.fetch(query, *args)]
            finally:
                await connection.close()

        with ThreadPoolExecutor(1) as thread:  # An async test has a loop running already.
            return thread.submit(asyncio.run, fetch()).result()

    def temporal(self, action):
        async def call():
            return await action(await Client.connect(self.status.temporal_address, data_converter=CONVERTER))

        return asyncio.run(call())

    def histories(self, run):
        """Every history of a run that has ended, oldest first."""

        async def fetch(client):
            handle, found = client.get_workflow_handle(run["id"]), []
            while (await handle.describe()).close_time is None:
                await asyncio.sleep(0.05)
            while not found or (
                earlier := found[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
            ):
                found.insert(
                    0, await client.get_workflow_handle(run["id"], run_id=earlier if found else None).fetch_history()
                )
            return found

        return self.temporal(fetch)

    def signal(self, run, name, *args):
        self.temporal(lambda client: client.get_workflow_handle(run["id"]).signal(name, args=args))


class User(Api):
    def __init__(self, stack, workspace, key, url=None):
        super().__init__(url or stack.status.url, key, patience=60)
        self.stack, self.workspace, self.key = stack, workspace, key

    def member(self, name, role="approver"):
        return User(self.stack, self.workspace, self.post("/members", {"name": name, "role": role})["key"])

    def with_key(self, **terms):
        made = self.post("/keys", {"name": "test", **terms})
        user = User(self.stack, self.workspace, made["key"])
        user.key_id = made["id"]
        return user

    def audit(self, action=None):
        return [(e["actor"], e["action"], e["subject"]) for e in self.items("/audit", action=action)][::-1]

    def put(self, path, body):
        return self.send("PUT", path, body)

    def raw(self, method, path, headers=(), **options):
        headers = {"Authorization": f"Bearer {self.key}", **dict(headers)}
        return httpx2.request(
            method, f"{self.url}/api/v1{path}", headers=headers, trust_env=False, verify=False, timeout=60, **options
        )

    def start(self, document, inputs=None, **options):
        saved = self.post("/graphs", document)
        return self.post("/runs", {"graph": saved["name"], "version": saved["version"], "inputs": inputs, **options})

    def read(self, run):
        return self.get(f"/runs/{run['id']}")

    def wait(self, run):
        """The run once it has ended or waits for a person."""
        for _ in range(40):
            began, found = time.monotonic(), self.get(f"/runs/{run['id']}", wait=5)
            assert "Perdure raised" not in str(found["waiting_for"])
            if time.monotonic() - began < 5:
                break
        return found

    def run(self, document, inputs=None, **options):
        return self.wait(self.start(document, inputs, **options))

    def ended(self, run):
        return eventually(lambda: (found := self.wait(run))["finished_at"] and found, 200)

    def waiting(self, run, reason):
        return eventually(lambda: next((w for w in self.read(run)["waiting_for"] if w["reason"] == reason), None))

    def act(self, run, action, body=None):
        return self.post(f"/runs/{run['id']}/{action}", body)

    def steps(self, run, **filters):
        return list(self.items(f"/runs/{run['id']}/steps", **filters))

    def log(self, run):
        return self.get(f"/runs/{run['id']}/events")["items"]

    def approvals(self, run, status="pending"):
        return list(self.items("/approvals", run=run["id"], status=status))

    def pending(self, run, count=1):
        return eventually(lambda: len(found := self.approvals(run)) == count and found)

    def decide(self, approval, approve=True, **options):
        return self.post(f"/approvals/{approval['id']}/decision", {"approve": approve, **options})

    def ledger(self):
        return [(e["kind"] + "?" * e["estimated"], e["amount"]) for e in self.items("/credits/ledger")]

    def with_model(self, standin, *replies):
        """Points `openai` at a stand-in, with gpt-5-mini at 1 credit for 100 tokens in and 10 tokens out."""
        standin.on("/v1/chat/completions", *replies)
        self.put(
            "/credentials/openai", {"provider": "openai", "api_key": "sk-model-key", "base_url": f"{standin.url}/v1"}
        )
        self.put("/prices", {"model": "openai/gpt-5-mini", "input": 100, "output": 1000})

    @property
    def env(self):
        return self.stack.env | {"PERDURE_API_KEY": self.key}

    def cli(self, *args, **options):
        return perdure(*args, env=self.env, **options)


def perdure(*args, input="", **options):
    command = [sys.executable, "-m", "perdure", *map(str, args)]
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=200, check=False, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
