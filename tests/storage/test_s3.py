"""Against moto's S3 server, on loopback."""

import asyncio
import secrets
from contextlib import contextmanager
from dataclasses import replace

import boto3
import pytest
from moto.server import ThreadedMotoServer

from perdure import Block, BlockOutput, File
from perdure.activities.world import world_of
from perdure.blocks.context import Context, WorldError
from perdure.blocks.runner import Attempt
from perdure.errors import Conflict, Invalid, Unavailable
from perdure.server import doctor
from perdure.services import audit, starting
from perdure.services.storage import files
from perdure.settings import FileSettings
from perdure.store import contents
from perdure.store.contents import Contents
from perdure.workflows.messages import RunRef
from tests.storage.test_files import READ, inline

KEY = {"PERDURE_S3_ACCESS_KEY_ID": "test-id", "PERDURE_S3_SECRET_ACCESS_KEY": "test-secret"}


class Bucket:
    def __init__(self):
        self.port, self.name = 0, f"files-{secrets.token_hex(4)}"
        self.start()
        self.env = KEY | {"PERDURE_S3_BUCKET": self.name, "PERDURE_S3_URL": f"http://127.0.0.1:{self.port}"}
        self.client = boto3.Session(*KEY.values(), region_name="us-east-1").client("s3", endpoint_url=self.env["PERDURE_S3_URL"])  # fmt: skip
        self.client.create_bucket(Bucket=self.name)

    def start(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def stop(self):
        self.server.stop()
        self.server._server.server_close()

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def objects(self):
        return [found["Key"] for found in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]


@pytest.fixture
def bucket(stack, ada, platform):
    """And `platform` keeps its files there."""
    made = Bucket()
    platform.contents = Contents(platform.database, FileSettings.from_env(made.env))
    yield made
    stack.sql("DELETE FROM strays WHERE workspace_id = $1", ada.workspace)
    made.stop()


@pytest.fixture
def caller(ada):
    return audit.on_behalf(ada.workspace, "ada")


async def test_content_opens_wherever_it_was_stored(stack, ada, caller, platform, bucket):
    ada.send("PUT", "/files/before", b"in postgres")
    for path in ("during", "copy"):
        await files.put(platform, caller, path, b"in s3")
    ada.post("/graphs", READ)
    ada.put("/block-prices", {"block": "files.read", "run": 3})
    await starting.start(platform, caller, starting.Order("test", inputs=inline(b"an input")))
    platform.contents = Contents(platform.database, FileSettings.from_env(bucket.env | {"PERDURE_FILE_STORE": "postgres"}))  # fmt: skip
    await files.put(platform, caller, "after", b"back again")

    found = [await files.read(platform, ada.workspace, path) for path in ("before", "during", "after")]

    assert found == [b"in postgres", b"in s3", b"back again"]
    assert stack.sql("SELECT count(*) FROM contents WHERE content IS NULL AND workspace_id = $1", ada.workspace) == [(2,)]  # fmt: skip
    assert len(bucket.objects()) == 2
    assert "PERDURE_S3_BUCKET" in ada.raw("GET", "/files/during").json()["message"]
    [run] = ada.items("/runs")  # The stack's own worker has no S3.
    assert "PERDURE_S3_BUCKET" in (await asyncio.to_thread(ada.waiting, run, "worker"))["detail"]
    assert stack.sql("SELECT sum(interruptions + failures) FROM steps WHERE workspace_id = $1", ada.workspace) == [(0,)]
    assert ada.read(run)["cost"] == 0
    ada.act(run, "cancel")


async def test_a_crash_between_the_two_stores_shows_nothing_and_is_swept(stack, ada, caller, platform, bucket):
    await files.put(platform, caller, "kept", b"kept")
    [kept] = bucket.objects()
    abandoned = await platform.contents.stage(ada.workspace, b"abandoned")
    await platform.contents.sweep()
    assert (len(bucket.objects()), ada.get("/storage")["bytes"]) == (2, 4)

    stack.sql("UPDATE strays SET due = now() WHERE workspace_id = $1", ada.workspace)
    with pytest.raises(Unavailable, match="swept"):
        async with platform.database.transaction() as session:
            await contents.add(session, ada.workspace, abandoned)
    await platform.contents.sweep()

    assert bucket.objects() == [kept]


async def test_an_outage_loses_nothing(ada, caller, platform, bucket, run_id, settings):
    world, settings = world_of(platform, None, RunRef(run_id, ada.workspace, "")), replace(settings, files=FileSettings.from_env(bucket.env))  # fmt: skip
    file = await files.put(platform, caller, "a", b"first")
    await files.put(platform, caller, "b", b"deleted")
    calls = []

    class Draw(Block, id="test.draw", effect="repeatable"):
        class Output(BlockOutput):
            image: File

        async def run(self, args, ctx):
            calls.append(ctx.charge(5))
            yield "image", await ctx.write("a.png", b"paid for")

    with bucket.down():
        drawing = asyncio.create_task(Attempt(Draw, {}, Context(world, "draw")).run(0.9))
        for call in (Context(world, "read").read(file), world.files.put("write", "a", b"second", True)):
            with pytest.raises(WorldError, match="S3"):
                await call
        await files.delete(platform, caller, "b")
        with pytest.raises(Unavailable):
            await platform.contents.sweep()
        assert not (await doctor._attempt("s3", doctor._bucket(settings.files.s3))).ok
        assert not drawing.done()
    [(_, image)] = await drawing
    await platform.contents.sweep()

    assert await files.read(platform, ada.workspace, "a") == b"first"
    assert (await files.content(platform, ada.workspace, image["file"]), len(calls)) == (b"paid for", 1)
    assert len(bucket.objects()) == 2
    assert (await doctor._attempt("s3", doctor._bucket(settings.files.s3))).ok


async def test_an_object_that_was_changed_behind_our_back_is_not_served(ada, caller, platform, bucket):
    await files.put(platform, caller, "a", b"ours")
    bucket.client.put_object(Bucket=bucket.name, Key=bucket.objects()[0], Body=b"else")

    with pytest.raises(Conflict, match="changed there"):
        await files.read(platform, ada.workspace, "a")


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"PERDURE_FILE_STORE": "s3"}, "PERDURE_S3_BUCKET"),
        ({"PERDURE_FILE_STORE": "disk"}, "PERDURE_FILE_STORE"),
        ({"PERDURE_FILE_QUOTA_BYTES": "10GB"}, "PERDURE_FILE_QUOTA_BYTES"),
        ({"PERDURE_S3_BUCKET": "s3://files"}, "PERDURE_S3_BUCKET"),
        (KEY, "PERDURE_S3_BUCKET"),
        ({"PERDURE_S3_BUCKET": "files", "PERDURE_S3_URL": "minio:9000"}, "PERDURE_S3_URL"),
        ({"PERDURE_S3_BUCKET": "files", "PERDURE_S3_ACCESS_KEY_ID": "id"}, "PERDURE_S3_SECRET_ACCESS_KEY"),
    ],
)
def test_a_wrong_setting_is_named(env, named):
    with pytest.raises(Invalid, match=named):
        FileSettings.from_env(env)
