"""Workflow histories kept for replay. A stored one is never rewritten: users' runs have histories like it."""

import asyncio
import gc
import gzip
import json
from pathlib import Path

from temporalio.client import WorkflowHistory

from perdure.server.doctor import replayer

FOLDER = Path(__file__).parents[1] / "upgrades" / "histories"
_OF_THIS_MACHINE = {"identity", "stackTrace", "workerVersion", "binaryChecksum", "workerInstanceKey"}


def replay(history):
    async def run():
        await replayer().replay_workflow(history)

    gc.disable()  # A full collection in this large process can pass for a deadlock.
    try:
        asyncio.run(run())
    finally:
        gc.enable()


def load(path):
    return WorkflowHistory.from_json("stored", gzip.decompress(path.read_bytes()).decode())


def replay_runs(stack, user, name, *, record):
    for number, run in enumerate(user.items("/runs"), 1):
        if not run["finished_at"]:
            user.act(run, "cancel")
        found = stack.histories(run)
        for history in found:
            replay(history)
        for part, history in {"": found[0], "-continued": found[-1]}.items() if len(found) > 1 else [("", found[0])]:
            if record and not (path := FOLDER / f"{name}-{number}{part}.json.gz").exists():
                path.write_bytes(gzip.compress(json.dumps(_anonymous(history.to_json_dict())).encode(), mtime=0))


def _anonymous(part):
    if isinstance(part, list):
        return [_anonymous(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("kind") == "TASK_QUEUE_KIND_STICKY":
        part = part | {"name": "sticky"}
    return {key: _anonymous(value) for key, value in part.items() if key not in _OF_THIS_MACHINE}
