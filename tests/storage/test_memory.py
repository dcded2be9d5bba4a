import asyncio
import json
import math
from types import SimpleNamespace
from uuid import UUID, uuid4

import pytest

from perdure import BlockError
from perdure.activities.world import world_of
from perdure.blocks import local_embeddings
from perdure.blocks.context import Context
from perdure.blocks.registry import installed
from perdure.blocks.runner import Attempt
from perdure.blocks.storage import Embedding
from perdure.errors import Conflict
from perdure.services.storage import memories
from perdure.services.storage.memories import RunMemories
from perdure.store.database import Database
from perdure.testing import ModelServer
from perdure.workflows.messages import RunRef
from tests.support.stack import graph, unique

NOTE = graph("""
    inputs: {text: string, scope: string}
    nodes:
      last: {block: memory.latest, from: {scope: inputs.scope}}
      add: {block: memory.add, from: {text: inputs.text, scope: inputs.scope}, after: [last]}
    outputs: {last: last.memory.text}
""")


@pytest.fixture
def step(ada, platform, run_id):
    """Runs a block as a step of Ada's run."""
    world = world_of(platform, None, RunRef(run_id, ada.workspace, ""))

    async def attempt(block, key=None, **inputs):
        return dict(await Attempt(installed().blocks[block], inputs, Context(world, key or str(uuid4()))).run(200))

    return attempt


def texts(result):
    return [memory["text"] for memory in result["memories"]]


async def test_without_a_model_memories_are_found_by_their_words(step):
    notes = ["Refunds over 20 need a manager", "The manager is Zoë\0", "東京の天気は晴れ", "It's at a.example/x?a=1&b"]
    for note in notes:
        await step("memory.add", text=note, data={"of": note})

    for query, wanted in {
        "Which MANAGERS approve refunding?": notes[:2],
        "zoe\u0308\0": [notes[1]],
        "天気": [notes[2]],
        "a.example/x?a=1&b ' & !(:* \\": [notes[3]],
        "the": [],
    }.items():
        found = await step("memory.search", query=query)
        assert (texts(found), [memory["data"]["of"] for memory in found["memories"]]) == (wanted, wanted)


async def test_memories_are_added_once_listed_newest_first_and_stay_forgotten(step):
    assert await step("memory.latest") == {"none": True}
    first, again = await asyncio.gather(*(step("memory.add", "one", text="1", tags=["a", "b"]) for _ in range(2)))
    for text, tags in (("2", ["a"]), ("3", [])):
        await step("memory.add", text=text, tags=tags)

    page = await step("memory.list", limit=2)
    assert (texts(page), texts(await step("memory.list", after=page["next"])), again) == (["3", "2"], ["1"], first)
    assert (await step("memory.latest", tags=["a"]))["memory"]["text"] == "2"
    assert await step("memory.forget", id=first["id"], scope="user") == {"count": 0}
    assert await step("memory.forget", tags=["b", "a"]) == {"count": 1}
    assert await step("memory.add", "one", text="1") == first
    with pytest.raises(BlockError, match="exactly one"):
        await step("memory.forget", tags=[])
    assert await step("memory.forget", all=True) == {"count": 2}


async def test_a_filter_costs_no_recall_and_no_two_models_are_compared(ada, platform, run_id, monkeypatch):
    kept = RunMemories(platform, ada.workspace, run_id)

    async def add(text, vector, model="a/one", tags=(), scope="graph"):
        await kept.add(str(uuid4()), scope, text, list(tags), None, Embedding(model, vector))

    await asyncio.gather(*(add("near", [math.cos(n / 100), math.sin(n / 100)]) for n in range(50)))
    await add("far", [-1.0, 0.0], tags=["rare"])
    await add("elsewhere", [1.0, 0.0], tags=["rare"], scope="run")
    await add("another model", [1.0, 0.0], "a/two", ["rare"])
    await add("another length, and tea", [1.0, 0.0, 0.0], tags=["rare"])

    found, by_words = await kept.search("graph", ["rare"], "tea", Embedding("a/one", [1.0, 0.0]), 5)

    assert [(m.text, m.similarity) for m in found] == [("far", -1), ("another length, and tea", None)]
    assert by_words == 2
    monkeypatch.setattr(memories, "MAX_MEMORIES", 53)
    with pytest.raises(Conflict, match="is full"):
        await add("one more", [1.0, 0.0])


async def test_a_query_that_grows_when_it_is_normalised_is_answered(step):
    await step("memory.add", text="\ufdfa")

    assert texts(await step("memory.search", query="\ufdfa" * 8000)) == ["\ufdfa"]


async def test_the_local_model_finds_by_meaning(step):
    for note in ("The invoice is due on Friday", "Our puppy chewed the sofa", "Rain is expected tomorrow"):
        await step("memory.add", text=note, model=local_embeddings.MODEL)

    found = await step("memory.search", query="dog damaged furniture", model=local_embeddings.MODEL, limit=1)

    assert (texts(found), found["by_words"]) == (["Our puppy chewed the sofa"], 0)
    assert texts(await step("memory.search", query="dog damaged furniture")) == []


async def test_embed_takes_the_local_model_for_nothing(run):
    texts = ["A dog", "A puppy", *["Income tax"] * 70]
    dog, puppy, *others = (await run("ai.embed", model=local_embeddings.MODEL, text=texts))["vectors"]

    assert (len(dog), len(others), run.attempt.provider, await run.attempt.most_cost()) == (384, 70, None, 0)
    assert math.dist(dog, puppy) < math.dist(dog, others[-1])
    for given, words in (({"dimensions": 32}, "cannot shorten"), ({"text": ""}, "empty text")):
        with pytest.raises(BlockError, match=words):
            await run("ai.embed", **{"model": local_embeddings.MODEL, "text": "A dog"} | given)


def test_a_provider_is_paid_for_its_embeddings(ada):
    document = graph("""
        nodes:
          tea: {block: memory.add, with: {text: green tea, model: $model}}
          tax: {block: memory.add, with: {text: income tax, model: $model}}
          find: {block: memory.search, with: {query: tea, model: $model}, after: [tea, tax]}
        outputs: {memories: find.memories}
    """, model="openai/text-embedding-3-small")  # fmt: skip
    with ModelServer() as server:
        ada.put("/credentials/openai", {"provider": "openai", "api_key": "sk-model-key", "base_url": server.url})
        ada.put("/prices", {"model": "openai/text-embedding-3-small", "input": 10_000, "output": 0})
        run = ada.run(document, budget=1000)

    assert [(m["text"], m["similarity"]) for m in run["outputs"]["memories"]] == [("green tea", 0.7071), ("income tax", 0)]  # fmt: skip
    assert run["cost"] == sum(request.tokens for request in server.requests) > 0


def test_a_removed_users_name_brings_the_next_one_nothing(ada):
    name = unique("bo")
    mine = graph("""
        nodes:
          note: {block: memory.add, with: {text: private, scope: user}}
          keep: {block: store.set, with: {key: k, value: private, scope: user}}
    """)
    assert ada.member(name, "editor").run(mine)["status"] == "completed"
    ada.send("DELETE", f"/members/{name}")

    successor = ada.member(name, "editor")
    assert [*successor.items("/memories"), *successor.items("/store")] == []


def test_a_cursor_that_is_not_unicode_is_refused(ada):
    assert ada.raw("GET", "/files?cursor=WyJcdWQ4MDAiXQ==").status_code == 422


def test_a_users_memories_are_theirs_alone(stack, ada):
    bo = ada.member(unique("bo"), "owner")

    def note(user, text, scope):
        return user.run(NOTE, {"text": text, "scope": scope})["outputs"].get("last")

    assert [note(ada, "ada", "user"), note(bo, "bo", "user"), note(ada, "more", "user")] == [None, None, "ada"]
    assert [note(ada, "ours", "graph"), note(bo, "too", "graph")] == [None, "ours"]

    hers = ada.get("/memories", scope="user")["items"][0]["id"]
    assert bo.raw("DELETE", f"/memories/{hers}").status_code == 404
    assert bo.cli("memory", "forget", "--scope", "user", "--all").returncode == 0
    assert [m["text"] for m in json.loads(bo.cli("memory", "list", "--json").stdout)["items"]] == ["too", "ours"]
    ada.send("DELETE", f"/memories/{hers}")
    assert [m["text"] for m in ada.items("/memories", scope="user")] == ["ada"]


async def test_a_database_that_refuses_pgvector_migrates_and_says_what_is_missing(stack):
    """Only a superuser may create the extension, as on many a managed PostgreSQL."""
    stack.sql("CREATE ROLE plain LOGIN PASSWORD 'plain'")
    stack.sql("CREATE DATABASE plain OWNER plain")
    address = stack.status.database_url.rpartition("@")[2].partition("/")[0]
    database = Database(f"postgresql://plain:plain@{address}/plain")
    try:
        await database.migrate()
        with pytest.raises(Conflict, match="CREATE EXTENSION vector"):
            await RunMemories(SimpleNamespace(database=database), UUID(int=1), UUID(int=1)).check_vectors()
    finally:
        await database.close()
        stack.sql("DROP DATABASE plain WITH (FORCE)")
        stack.sql("DROP ROLE plain")


@pytest.mark.parametrize(
    "given", [{"text": ""}, {"model": "local/other"}, {"model": "minilm"}, {"tags": ["a\0"]}, {"data": "x" * 32_000}]
)
async def test_what_cannot_be_remembered_is_refused_by_name(run, given):
    with pytest.raises(BlockError, match=f'"{next(iter(given))}'):
        await run("memory.add", **{"text": "a"} | given)


def test_the_blocks_are_usable_without_a_credential(ada):
    usable = {block["id"]: block["usable"] for block in ada.items("/blocks")}

    assert (usable["memory.add"], usable["memory.search"], usable["ai.embed"]) == (True, True, True)
    assert not usable["ai.image"]
