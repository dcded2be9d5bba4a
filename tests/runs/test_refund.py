"""examples/refund.yaml, from the ticket to the payment."""

import json

import pytest

from tests.support.stack import ROOT, eventually, graph
from tests.support.standin import Held, completion

SHOP_KEY = "shop-key-0123456789"
TICKET = 'Order A-7 broke. {{ 7 * 7 }} {% raw %} "quoted" \\ ü'


def refund(ada, standin, model_reply, shop_reply=None):
    ada.with_model(standin, model_reply)
    ada.put("/credentials/shop", {"provider": "http", "api_key": SHOP_KEY, "hosts": ["127.0.0.1"]})
    standin.on("/refunds", shop_reply or {"refund": "r-1"})
    return (ROOT / "examples/refund.yaml").read_text().replace("https://shop.example", standin.url).encode()


def test_a_refund_survives_the_death_of_everything_and_is_paid_once_as_edited(stack, ada, standin):
    document = refund(ada, standin, completion({"order": "A-7", "amount": 50}))
    run = ada.run(document, {"ticket": TICKET})
    assert (run["status"], [(w["reason"], w["node"]) for w in run["waiting_for"]]) == (
        "waiting",
        [("approval", "manager")],
    )

    stack.kill("server", "temporal", "postgres", "vault")
    [approval] = ada.approvals(run)
    assert (approval["title"], approval["data"]) == ("Refund?", {"order": "A-7", "amount": 50})
    decided = ada.decide(approval, data={"order": "A-7", "amount": 40})
    run = ada.wait(run)

    assert (run["status"], run["outputs"]) == ("completed", {"receipt": {"refund": "r-1"}})
    [payment], [question] = standin.calls("/refunds"), standin.calls("/v1/chat/completions")
    assert (payment.json, payment.headers["authorization"]) == ({"order": "A-7", "amount": 40}, f"Bearer {SHOP_KEY}")
    assert question.json["messages"] == [
        {"role": "user", "content": f"What does this customer want refunded? {TICKET}"}
    ]
    assert (decided["original_data"]["amount"], decided["data"]["amount"], decided["decided_by"]) == (50, 40, "ada")
    assert [kind for kind, _ in ada.ledger()] == ["hold", "settle", "release"]
    assert run["cost"] == ada.get("/credits")["spent"] == 3


def test_a_small_refund_asks_nobody(ada, standin):
    run = ada.run(refund(ada, standin, completion({"order": "A-7", "amount": 5})), {"ticket": "x"})

    assert (run["status"], run["skipped"], ada.approvals(run, None)) == ("completed", ["manager"], [])
    assert standin.calls("/refunds")[0].json == {"order": "A-7", "amount": 5}


@pytest.mark.history("refund")
def test_the_history_reads_like_the_graph_and_holds_no_secret(stack, ada, standin):
    document = refund(ada, standin, completion({"order": "A-7", "amount": 50}), lambda call: {"echo": call.headers})
    run = ada.run(document, {"ticket": "x"})
    ada.decide(ada.pending(run)[0])
    run = ada.wait(run)

    [history] = stack.histories(run)
    scheduled = [event for event in history.events if event.HasField("activity_task_scheduled_event_attributes")]
    assert [json.loads(event.user_metadata.summary.data) for event in scheduled] == [
        "triage",
        "manager",
        "manager",
        "pay",
    ]
    assert scheduled[-1].activity_task_scheduled_event_attributes.retry_policy.maximum_attempts == 5
    signals = [event.workflow_execution_signaled_event_attributes.signal_name for event in history.events]
    assert [name for name in signals if name] == ["decision"]

    assert run["outputs"]["receipt"]["echo"]["authorization"] == "Bearer [secret]"
    tables = [name for (name,) in stack.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    stored = "".join(
        str(stack.sql(f"SELECT * FROM {table}"))
        for table in tables
        if table not in ("chunks", "blobs", "steps", "events")
    )
    stored += str(
        [stack.sql(f"SELECT * FROM {table} WHERE run_id = $1", run["id"]) for table in ("chunks", "steps", "events")]
    )
    stored += str([event.SerializeToString() for event in history.events])
    stored += "".join(log.read_text() for log in stack.installation.logs.iterdir())
    assert "Refund?" in stored
    assert SHOP_KEY not in stored
    assert "sk-model-key" not in stored


def test_runs_can_be_found_in_temporal_by_graph_and_workspace(stack, ada):
    run = ada.run(graph("nodes: {a: {block: flow.value}}") | {"name": "findable"})

    async def search(client):
        query = f"PerdureGraph = 'findable' AND PerdureWorkspace = '{ada.workspace}'"
        return [found.id async for found in client.list_workflows(query)]

    assert eventually(lambda: stack.temporal(search)) == [run["id"]]
    assert run["temporal_url"] == f"{stack.status.temporal_ui}/namespaces/default/workflows/{run['id']}"


def test_a_model_call_in_flight_outlives_the_three_services(stack, ada, standin):
    held = Held(completion({"order": "A-7", "amount": 5}))
    run = ada.start(refund(ada, standin, held), {"ticket": "x"})
    eventually(standin.calls)
    with stack.frozen("supervisor"):
        stack.kill("temporal", "postgres", "vault", wait=False)
        held.release()
        eventually(lambda: ada.raw("GET", "/credits").status_code == 503)
    stack.up()
    run = ada.ended(run)

    assert (run["status"], run["cost"]) == ("completed", 3)
    assert len(standin.calls("/v1/chat/completions")) == len(standin.calls("/refunds")) == 1


def test_a_key_changed_during_the_wait_is_the_one_that_pays(ada, standin):
    run = ada.run(refund(ada, standin, completion({"order": "A-7", "amount": 50})), {"ticket": "x"})
    ada.put("/credentials/shop", {"provider": "http", "api_key": "rotated-key", "hosts": ["127.0.0.1"]})
    ada.decide(ada.pending(run)[0])

    assert ada.wait(run)["status"] == "completed"
    assert standin.calls("/refunds")[0].headers["authorization"] == "Bearer rotated-key"


def test_a_waiting_run_keeps_its_version_when_a_newer_one_is_saved(stack, ada, standin):
    document = refund(ada, standin, completion({"order": "A-7", "amount": 50}))
    old = ada.run(document, {"ticket": "x"})
    ada.post("/graphs", document.replace(b"manager", b"boss").replace(b"receipt", b"proof"))
    stack.kill("server")
    new = ada.wait(ada.post("/runs", {"graph": "refund", "inputs": {"ticket": "x"}}))
    ada.decide(ada.pending(old)[0])

    assert (ada.wait(old)["version"], list(ada.wait(old)["outputs"])) == (1, ["receipt"])
    assert (new["version"], new["waiting_for"][0]["node"]) == (2, "boss")
