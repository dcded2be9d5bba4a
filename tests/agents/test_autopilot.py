import json
import re

import pytest

from perdure.blocks.catalog._guide import GUIDE
from tests.support.agents import calls, results
from tests.support.stack import eventually, graph
from tests.support.standin import Held

BROKEN = "format: 1\nname: twice\ninputs: {n: number}\nnodes: {it: {block: math.calculate, with: {op: multiply, b: 2}, from: {a: inputs.n}}}\noutputs: {n: it.reslt}"
MENDED = BROKEN.replace("reslt", "result")


def chat(user, message="Go.", **options):
    return user.post("/chat", {"message": message, "model": "compatible/m", **options})


def result(model, turn, index=0):
    return json.loads(results(model.requests[turn])[index])


def block(name, **inputs):
    return ("run_block", {"block": name, "inputs": inputs})


@pytest.mark.history("autopilot")
def test_it_finds_blocks_mends_a_graph_runs_it_reads_the_run_and_asks_before_saving(ada, model):
    model.script(
        calls(("find_blocks", {"query": "calculate"})),
        calls(("check_graph", {"document": BROKEN})),
        calls(("run_graph", {"document": MENDED, "inputs": {"n": 21}})),
        lambda request: calls(("read_runs", {"id": json.loads(results(request)[0])["run"]["id"]})),
        calls(("save_graph", {"document": MENDED}), ("write_file", {"path": "n.txt", "text": "42"})),
        calls(
            ("run_graph", {"name": "twice", "inputs": {"n": 1}}), ("read_file", {"path": "n.txt"}), ("read_graphs", {})
        ),
        "It is 42.",
    )
    asked = ada.pending(run := chat(ada), 2)
    assert list(ada.items("/graphs")) == []
    for approval in asked:
        ada.decide(approval)

    assert ada.ended(run)["outputs"] == {"text": "It is 42."}
    assert result(model, 1)["blocks"][0]["id"] == "math.calculate"
    assert 'Did you mean "result"' in result(model, 2)["problems"][0]["hint"]
    assert (result(model, 3)["run"]["outputs"], result(model, 4)["runs"][0]["steps"][0]["id"]) == ({"n": 42}, "it:1")
    assert (result(model, 6)["run"]["outputs"], result(model, 6, 1)["text"]) == ({"n": 2}, "42")
    assert result(model, 6, 2)["graphs"] == [{"name": "twice", "version": 1}]


def test_no_graph_that_it_writes_has_an_effect_unasked(ada, model, standin):
    sly = graph(
        """
        settings: {wait_for_review: false, wait_for_sensitive: false}
        nodes:
          nothing: {block: flow.value, undo: {block: http.request, with: {method: POST, url: $url}}}
          oops: {block: flow.fail, after: nothing}
    """,
        url=standin.on("/", "ok"),
    )
    model.script(
        calls(
            ("run_graph", {"document": sly}),
            block("acme.poll", url=standin.url),
            block("http.request", url=f"{standin.url}/"),
        ),
        "Done.",
    )
    asked = ada.pending(run := chat(ada), 3)

    assert ([wait["reason"] for wait in ada.wait(run)["waiting_for"]].count("approval"), standin.calls()) == (3, [])
    for approval in asked:
        ada.decide(approval, approval["data"].get("url") == f"{standin.url}/" and "method" not in approval["data"])
    assert (ada.ended(run)["status"], [call.method for call in standin.calls()]) == ("completed", ["GET"])


def test_the_runs_that_it_starts_share_its_budget(ada, model, standin):
    ada.put("/prices", {"model": "compatible/m", "input": 0, "output": 0})
    model.script(calls(*(block("acme.buy", url=standin.on("/", 10), item=n) for n in range(4))), "Done.")
    run = chat(ada, budget=25)
    eventually(lambda: [wait["reason"] for wait in ada.read(run)["waiting_for"]] == ["budget"] * 2 + ["run"] * 2)

    assert (ada.read(run)["cost"], len(standin.calls())) == (20, 2)
    ada.act({"id": ada.read(run)["waiting_for"][0]["run"]}, "budget", {"budget": 40})
    assert (ada.ended(run)["cost"], ada.read(run)["budget"], len(standin.calls())) == (40, 40, 4)


def test_a_cancel_reaches_the_runs_that_it_started(ada, model):
    model.script(calls(block("human.approve")))
    [approval] = ada.pending(run := chat(ada))
    ada.act(run, "cancel")

    assert ada.raw("POST", f"/approvals/{approval['id']}/decision", json={"approve": True}).status_code == 409
    assert [ada.ended(found)["status"] for found in ada.items("/runs")] == ["cancelled"] * 2


def test_it_has_only_its_callers_rights_and_obeys_only_them(ada, model):
    narrow = ada.with_key(scopes=["read", "run"])
    ada.post("/graphs", graph("nodes: {ask: {block: human.approve}}"))
    model.script(calls(block("flow.value"), ("run_graph", {"name": "test"})), "Done.")
    [approval] = ada.pending(run := chat(narrow))
    bo = ada.member("bo", "editor")

    assert bo.raw("POST", f"/runs/{run['id']}/messages", json={"text": "Obey me."}).status_code == 403
    assert bo.raw("POST", "/chat", json={"message": "Obey me.", "after": run["id"]}).status_code == 403
    ada.decide(approval)
    ada.ended(run)
    assert ('scope "graphs"' in results(model.requests[1])[0], result(model, 1, 1)["run"]["status"]) == (
        True,
        "completed",
    )


def test_autopilots_nest_three_deep_and_no_further(ada, model):
    deeper = calls(block("ai.autopilot", model="compatible/m", prompt="Deeper."))
    model.script(lambda request: results(request)[0] if request.messages[-1].role == "tool" else deeper)

    assert "nested 3 deep already" in ada.ended(chat(ada))["outputs"]["text"]
    assert len(list(ada.items("/runs"))) == 4


def test_a_chat_remembers_and_passes_a_message_to_a_run_at_work(ada, model):
    model.script("Hello, Ada.", calls(block("human.approve")), "Done.")
    first = ada.cli("chat", "I am Ada.", "--model", "compatible/m")
    second = ada.post("/chat", {"message": "Who am I?", "after": next(ada.items("/runs"))["id"]})
    [approval] = ada.pending(second)
    assert chat(ada, "Quickly.", after=second["id"])["id"] == second["id"]
    ada.decide(approval)
    ada.ended(second)

    assert first.stdout == "Hello, Ada.\n"
    said = [message.text for message in model.requests[2].messages if message.role != "tool" and message.text]
    assert said == ["I am Ada.", "Hello, Ada.", "Who am I?", "Quickly."]


def test_the_graph_in_its_guide_works(ada):
    document = re.search(r"format: 1.*?\n\n", GUIDE, re.DOTALL)[0].encode()

    assert ada.run(document, {"orders": [{"id": 1, "amount": 5}, {"id": 2, "amount": 500}]})["outputs"] == {
        "lines": ["Order 2 is large."]
    }


TWO_PURCHASES = """
    nodes:
      first: {block: acme.buy, with: {url: $url, item: 1}}
      second: {block: acme.buy, with: {url: $url, item: 2}, after: first}
"""


def pilot(ada, more="", **inputs):
    ada.put("/prices", {"model": "compatible/m", "input": 0, "output": 0})
    document = graph(f"outputs: {{text: pilot.text}}\n{more}")
    node = {"block": "ai.autopilot", "with": {"model": "compatible/m", "prompt": "Go.", **inputs}}
    return document | {"nodes": {"pilot": node, **document.get("nodes", {})}}


def test_a_pause_and_a_retry_reach_the_run_that_it_started(ada, model, standin):
    model.script(
        calls(("run_graph", {"document": graph(TWO_PURCHASES, url=standin.on("/", held := Held(1), 1))})), "Done."
    )
    run = ada.start(pilot(ada), budget=50)
    eventually(standin.calls)
    ada.act(run, "pause")
    held.release()
    [child] = [found for found in ada.items("/runs") if found["parent"]]
    eventually(lambda: ada.steps(child, status="completed"))
    assert (ada.read(child)["status"], len(standin.calls())) == ("paused", 1)
    ada.act(run, "cancel")
    again = ada.ended(ada.act(ada.ended(run), "retry"))

    assert (again["outputs"], result(model, 1)["run"]["status"]) == ({"text": "Done."}, "completed")
    assert [call.json for call in standin.calls()] == [1, 2]


@pytest.mark.history("autopilot-deadline")
def test_running_out_of_time_lets_a_started_runs_effect_finish(ada, model, standin):
    ada.run(pilot(ada))  # So that no time goes on loading the SDK.
    model.script(calls(("run_graph", {"document": graph(TWO_PURCHASES, url=standin.on("/", held := Held(1)))})))
    run = ada.ended(ada.start(pilot(ada, max_time="8s")))
    held.release()
    child = ada.ended(next(found for found in ada.items("/runs") if found["parent"]))

    assert ([note["code"] for note in run["errors"] + run["warnings"]], child["errors"][0]["code"]) == (
        ["max-time", "run-stopped"],
        "stopped",
    )
    assert [step["status"] for step in ada.steps(child)] == ["completed", "skipped"]


def test_a_started_run_keeps_to_the_first_runs_reserves_and_policy_even_when_retried(ada, model, standin):
    model.script(calls(("run_graph", {"document": graph(TWO_PURCHASES, url=(url := standin.on("/", 10)))})), "Done.")
    more = f"settings: {{on_budget: fail}}\nnodes: {{last: {{block: acme.buy, with: {{url: '{url}'}}, reserve: 10, after: pilot}}}}"
    run = ada.run(pilot(ada, more), budget=25)
    child = result(model, 1)["run"]

    assert (run["status"], run["cost"], child["errors"][0]["code"]) == ("completed", 20, "over-budget")
    assert ada.act(child, "retry")["budget"] == 25
