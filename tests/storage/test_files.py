import asyncio
import base64
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from perdure.client.api import segment
from perdure.errors import PerdureError
from perdure.services.storage.files import RunFiles
from perdure.store import blobs
from tests.storage.test_file_blocks import NOT_PATHS
from tests.support.stack import graph

READ = graph("inputs: {doc: file}\nnodes: {read: {block: files.read, from: {file: inputs.doc}}}\noutputs: {text: read.text, doc: inputs.doc}")  # fmt: skip
READ_LATER = graph("""
    inputs: {doc: file}
    nodes:
      ask: {block: human.approve}
      read: {block: files.read, from: {file: inputs.doc}, after: [ask.approved]}
    outputs: {text: read.text}
""")


def put(user, path, content):
    return user.send("PUT", f"/files/{segment(path)}", content)


def inline(content):
    return {"doc": {"name": "doc.txt", "base64": base64.b64encode(content).decode()}}


def used(user):
    found = user.get("/storage")
    return found["bytes"], found["count"]


def limit(user, **quota):
    with closing(user.stack.operator()) as operator:
        operator.put(f"/workspaces/{user.workspace_name}/file-quota", quota)


def test_a_file_comes_back_as_it_went_in_and_never_as_a_page(ada):
    page, path = b"<script>alert(1)</script>\0\xff", 'a b/50%_#?";é.html'
    stored = put(ada, path, page)
    put(ada, "a b/50x", b"")

    for address in (f"/files/{segment(path)}", f"/contents/{stored['file']}?name=x%0D%0A.html"):
        reply = ada.raw("GET", address)
        assert (reply.content, reply.headers["Content-Type"]) == (page, "application/octet-stream")
        assert reply.headers["Content-Disposition"].startswith("attachment;")
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        assert "sandbox" in reply.headers["Content-Security-Policy"]
    assert [file["path"] for file in ada.items("/files", limit=1)] == [path, "a b/50x"]
    assert ada.get("/files", prefix="a b/50%")["items"] == [stored]
    assert ada.raw("GET", "/files/a b/50x").content == b""


def test_no_spelling_leads_out_of_the_workspace(stack, ada):
    theirs = put(bo := stack.user(), "secret", b"theirs")

    for path in [*NOT_PATHS, f"../{bo.workspace}/secret"]:
        assert ada.raw("PUT", f"/files/{segment(path)}", content=b"x").status_code in (404, 422), path
    for doc in (theirs, {"path": "secret"}, {"path": f"../{bo.workspace}/secret"}, {"name": "a", "file": "\0"}):
        with pytest.raises(PerdureError, match='The file in the input "doc"'):
            ada.start(READ, {"doc": doc})
    by_reference = ada.run(graph("nodes: {read: {block: files.read, with: {file: $file}}}", file=theirs))

    assert by_reference["errors"][0]["code"] == "missing-file"
    assert used(ada) == (0, 0)


def test_the_quota_holds_against_racing_uploads_and_every_other_way_in(ada):
    limit(ada, bytes=35)
    with ThreadPoolExecutor(12) as threads:
        replies = threads.map(lambda n: ada.raw("PUT", f"/files/{n}", content=b"%10d" % n).status_code, range(12))
    assert sorted(replies) == [200] * 3 + [409] * 9

    with pytest.raises(PerdureError, match="quota of 35 bytes"):
        ada.start(READ, inline(b"six by"))
    written = ada.run(graph("nodes: {write: {block: files.write, with: {path: a, text: six by}}}"))
    assert (written["errors"][0]["code"], used(ada)) == ("quota-exceeded", (30, 3))

    limit(ada, bytes=1, count=3)
    path = ada.get("/files")["items"][0]["path"]
    put(ada, path, b"smaller")
    with pytest.raises(PerdureError, match="quota of 3 files"):
        put(ada, "copy", b"smaller")
    assert used(ada) == (27, 3)


async def test_what_a_block_writes_without_a_path_counts_too(ada, platform, run_id):
    limit(ada, count=2)
    files = RunFiles(platform, ada.workspace, run_id)

    results = await asyncio.gather(*(files.attach("a", b"%d" % n) for n in range(6)), return_exceptions=True)

    assert [getattr(result, "code", None) for result in results].count("quota-exceeded") == 4
    assert ada.post("/storage/prune", {"older_than": "0s"}) == {"bytes": 0, "count": 0}
    assert used(ada) == (2, 2)


async def test_a_late_repeat_of_a_step_leaves_a_newer_file_alone(ada, platform, run_id):
    files = RunFiles(platform, ada.workspace, run_id)
    first = await files.put("write", "a", b"old", False)
    assert await files.delete("delete", "a")
    put(ada, "a", b"new")

    assert (await files.put("write", "a", b"old", False), await files.delete("delete", "a")) == (first, True)
    assert ada.raw("GET", "/files/a").content == b"new"


async def test_a_deleted_file_stays_for_a_run_that_has_it_and_no_longer(ada, platform):
    kept = put(ada, "in/doc.txt", b"first")
    run = ada.start(READ_LATER, {"doc": {"path": "in/doc.txt"}})
    put(ada, "in/doc.txt", b"second")
    ada.send("DELETE", "/files/in/doc.txt")
    await platform.contents.sweep()
    assert (ada.get("/files")["items"], used(ada)) == ([], (5, 1))

    ada.decide(ada.pending(run)[0])
    done = ada.ended(run)
    await platform.contents.sweep()

    assert done["inputs"]["doc"] == {"file": kept["file"], "name": "doc.txt", "size": 5}
    assert (done["outputs"], used(ada)) == ({"text": "first"}, (0, 0))
    assert ada.raw("GET", f"/contents/{kept['file']}").status_code == 404


def test_what_a_run_was_given_stays_until_it_is_pruned(ada):
    put(ada, "same", b"given")
    run, _ = ada.run(READ, inline(b"given")), ada.run(READ, inline(b"also named"))
    put(ada, "named", b"also named")
    ada.send("DELETE", "/files/same")

    assert ada.post("/storage/prune", {"older_than": "1h"})["count"] == 0
    assert ada.raw("GET", f"/contents/{run['outputs']['doc']['file']}").content == b"given"
    assert ada.post("/storage/prune", {"older_than": "0s"}) == {"bytes": 5, "count": 1}
    assert ada.raw("GET", "/files/named").content == b"also named"
    with pytest.raises(PerdureError, match="has been deleted"):
        ada.act(run, "retry", {"from": "read"})


async def test_a_file_that_an_earlier_version_stored_still_opens(ada, platform):
    async with platform.database.transaction() as session:
        ref = await blobs.put(session, ada.workspace, b"old")

    run = ada.run(READ, {"doc": {"file": ref, "name": "old.txt"}})

    assert run["outputs"] == {"text": "old", "doc": {"file": ref, "name": "old.txt", "size": 3}}


def test_the_command_line_moves_files(ada, tmp_path):
    (source := tmp_path / "März 1.bin").write_bytes(content := bytes(range(256)))

    assert ada.cli("file", "put", source, "in/").returncode == 0
    assert json.loads(ada.cli("file", "list", "--json").stdout)["items"][0]["path"] == "in/März 1.bin"
    ada.cli("file", "get", hashlib.sha256(content).hexdigest(), "-o", tmp_path / "back")
    ran = ada.cli("run", ada.post("/graphs", READ)["name"], "-i", "doc=workspace:in/März 1.bin", "--json")
    assert json.loads(ran.stdout)["outputs"]["doc"]["size"] == 256
    assert ada.cli("file", "delete", "in/März 1.bin").returncode == 0
    missing = ada.cli("file", "get", "in/März 1.bin", "-o", tmp_path / "back")

    assert (missing.returncode, (tmp_path / "back").read_bytes()) == (2, content)
