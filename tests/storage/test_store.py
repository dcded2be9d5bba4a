import asyncio
import json
from uuid import uuid4

import pytest

from perdure import BlockError
from perdure.errors import Conflict
from perdure.services.storage import kept
from perdure.services.storage.kept import RunValues
from tests.support.stack import graph, unique

SEEN = graph("""
    inputs: {key: any}
    nodes: {once: {block: store.seen, from: {key: inputs.key}}}
    outputs: {new: once.new, seen: once.seen}
""")
SCOPES = ("workspace", "user", "graph", "run")
SWAP = graph("""
    inputs: {value: any, scopes: list}
    nodes:
      each: {block: flow.each, with: {graph: swap}, from: {items: inputs.scopes, inputs.value: inputs.value}}
    outputs: {before: each.results}
    graphs:
      swap:
        inputs: {item: string, value: any}
        nodes:
          get: {block: store.get, with: {key: k, default: none}, from: {scope: inputs.item}}
          set: {block: store.set, with: {key: k}, from: {scope: inputs.item, value: inputs.value}, after: [get]}
        outputs: {value: get.value}
""")


@pytest.fixture
def values(ada, platform, run_id):
    return RunValues(platform, ada.workspace, run_id)


def swap(user, value, name="test"):
    """Sets a key in every scope, and gives what each held before."""
    run = user.run(SWAP | {"name": name}, {"value": value, "scopes": SCOPES})
    return [result["value"] for result in run["outputs"]["before"]]


def test_of_racing_runs_exactly_one_gets_new(ada):
    runs = [ada.start(SEEN, {"key": 7}) for _ in range(6)]

    outputs = [ada.ended(run)["outputs"] for run in runs]

    assert (outputs.count({"new": 7}), outputs.count({"seen": 7})) == (1, 5)


async def test_racing_and_repeated_attempts_each_keep_their_answer(values):
    def attempts():
        return asyncio.gather(*(values.set(f"step-{n % 15}", "graph", "k", True, None, False) for n in range(30)))

    first = await attempts()
    await values.delete("undo", "graph", "k")

    assert (first[:15].count(True), first[15:]) == (1, first[:15])
    assert (await attempts(), await values.get("graph", "k")) == (first, [])


def test_a_retry_takes_over_the_answer_and_the_scope_of_its_run(stack, ada):
    first = ada.run(graph("""
        inputs: {divisor: number}
        nodes:
          once: {block: store.seen, with: {key: k, value: null, scope: run}}
          fail: {block: math.calculate, with: {op: divide, a: 1}, from: {b: inputs.divisor}, after: [once]}
          get: {block: store.get, with: {key: k, scope: run}, after: [fail]}
        outputs: {new: once.new, seen: once.seen, found: get.found}
    """), {"divisor": 0})  # fmt: skip
    # As a worker leaves it that dies between the change and its record, in a run that then ends.
    stack.sql("UPDATE steps SET status = 'cancelled', maybe_done = true, outputs = NULL WHERE workspace_id = $1 AND node = 'once'", ada.workspace)  # fmt: skip

    second = ada.ended(ada.act(first, "retry", {"inputs": {"divisor": 1}}))

    assert ada.steps(second, node="once")[0]["attempts"] == 1
    assert second["outputs"] == {"new": None, "found": True}
    assert [item["holder"] for item in ada.items("/store", run=second["id"])] == [first["id"]]


def test_each_scope_is_shared_as_far_as_it_says(stack, ada):
    bo = ada.member(unique("bo"), "owner")

    assert swap(ada, None) == ["none"] * 4
    assert swap(ada, "ada") == [None, None, None, "none"]
    assert swap(bo, "bo", "other") == ["ada", "none", "none", "none"]
    assert swap(stack.user(), "stranger") == ["none"] * 4

    assert [item["value"] for item in bo.items("/store", limit=2) if item["scope"] == "user"] == ["bo"]
    assert bo.post("/store/clear", {"scope": "user", "all": True}) == {"count": 1}
    assert [item["value"] for item in ada.items("/store", scope="user")] == ["ada"]
    for vague in ({"all": True}, {"scope": "graph"}, {"scope": "user", "graph": "test", "all": True}):
        assert ada.raw("POST", "/store/clear", json=vague).status_code == 422
    assert "1" in ada.cli("store", "clear", "k", "--graph", "other").stderr
    assert [item["holder"] for item in json.loads(ada.cli("store", "list", "--scope", "graph", "--json").stdout)["items"]] == ["test"]  # fmt: skip


async def test_keys_and_values_are_kept_as_they_were_written(ada, values):
    keys = ["a", "A", "a ", "a\0", "a\0b", "%", "é", "e\u0301", "🍵" * 10_000, "🍵" * 9_999 + "!"]
    for key in keys:
        await values.set(str(uuid4()), "graph", key, {"z": key, "a": 10**30}, None, True)

    for key in keys:
        assert [list(value.items()) for value in await values.get("graph", key)] == [[("z", key), ("a", 10**30)]]
    assert sorted(item["key"] for item in ada.items("/store")) == sorted(keys)


async def test_a_late_repeat_leaves_a_newer_value_alone(values):
    await values.set("first", "graph", "k", "old", None, True)
    await values.delete("second", "graph", "k")
    await values.set("third", "graph", "k", "new", None, True)

    await values.set("first", "graph", "k", "old", None, True)
    assert await values.delete("second", "graph", "k")
    assert await values.get("graph", "k") == ["new"]


async def test_a_key_expires_and_gives_up_its_room(stack, ada, values, monkeypatch):
    monkeypatch.setattr(kept, "MAX_KEYS", 2)
    monkeypatch.setattr(kept, "MAX_SCOPE_BYTES", 20)
    for key, ttl in (("brief", 0.001), ("gone", 0.001), ("long", 3600)):
        await values.set(key, "graph", key, 1, ttl, False)
        await asyncio.sleep(0.002)

    assert [await values.set(f"{key} again", "graph", key, 1, None, False) for key in ("brief", "long")] == [
        True,
        False,
    ]
    for key, value in (("third", 1), ("long", "x" * 20)):
        with pytest.raises(Conflict, match="is full"):
            await values.set("refused", "graph", key, value, None, True)
    await kept.sweep(values.platform.database)
    assert stack.sql("SELECT count(*) FROM kept_values WHERE workspace_id = $1", ada.workspace) == [(2,)]


@pytest.mark.parametrize("given", [{"key": ""}, {"key": "k" * 10_001}, {"key": None}, {"value": "v" * 256_000}, {"ttl": "0s"}])  # fmt: skip
async def test_what_is_past_a_limit_is_refused_by_name(run, given):
    with pytest.raises(BlockError, match=f'"{next(iter(given))}'):
        await run("store.set", **{"key": "k", "value": 1} | given)
