import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stack import eventually, graph
from tests.support.standin import Held, Reply, completion

GENERATE = (
    "nodes: {write: {block: ai.generate, with: {model: $model, prompt: Go, max_tokens: 50}, retry: {delay: 10ms}}}"
)
MODEL = "openai/gpt-5-mini"
BOUND = 7.1


def test_a_retried_block_of_a_plugin_is_charged_once(ada, standin):
    ada.post("/credits/grants", {"credits": 10})
    ada.put("/credentials/websearch", {"provider": "websearch", "api_key": "search-key"})
    run = ada.run(
        graph(
            """
        nodes: {search: {block: acme.search, with: {url: $url, query: tidal power}, retry: {delay: 10ms}}}
        outputs: {titles: {source: search.hit.title, collect: true}, count: search.count}
    """,
            url=standin.on("/search", Reply(503), ["tides", "waves"]),
        )
    )

    assert run["outputs"] == {"titles": ["tides", "waves"], "count": 2}
    assert [call.headers["x-key"] for call in standin.calls()] == ["search-key"] * 2
    assert ada.ledger() == [("grant", 10), ("hold", 2), ("release", 2), ("hold", 2), ("settle", 2)]
    assert (ada.get("/credits")["balance"], ada.steps(run)[0]["cost"]) == (8, 2)


@pytest.mark.parametrize(
    ("replies", "error", "cost"),
    [
        ([Reply(500), Reply(429), completion("ok")], None, 3),
        ([completion(""), completion("ok")], None, 6),
        ([completion("ok", tokens=None)], None, BOUND),
        ([completion("ok", tokens=(-5, 1))], None, BOUND),
        ([completion("ok", tokens=(2000, 0))], None, 20),
        ([Reply(400)], "http-400", 0),
        ([completion("half", finish="length")], "cut-off", 3),
        ([completion(None, refusal="No.")], "model-refused", 3),
    ],
    ids=["errors", "empty", "no usage", "absurd usage", "above the bound", "400", "cut off", "refused"],
)
def test_a_model_call_costs_what_was_billed(ada, standin, replies, error, cost):
    ada.with_model(standin, *replies)
    run = ada.run(graph(GENERATE, model=MODEL))

    assert ([found["code"] for found in run["errors"]], len(standin.calls())) == ([error] * bool(error), len(replies))
    assert (run["cost"], ada.get("/credits")["held"]) == (cost, 0)


def test_an_attempt_lost_in_a_crash_is_charged_in_full_as_an_estimate(stack, ada, standin):
    ada.with_model(standin, Held(), completion("ok"))
    run = ada.start(graph(GENERATE, model=MODEL))
    eventually(standin.calls)
    stack.kill("server")

    assert ada.wait(run)["status"] == "completed"
    assert ada.ledger() == [("hold", BOUND), ("settle?", BOUND), ("hold", BOUND), ("settle", 3), ("release", 4.1)]


def test_an_unpriced_model_runs_with_a_warning_but_not_under_a_budget(ada, standin):
    ada.with_model(standin, completion("ok"))
    document = graph(GENERATE, model="openai/not-in-any-list")

    assert ([error["code"] for error in ada.run(document, budget=100)["errors"]], standin.calls()) == (
        ["unpriced-model"],
        [],
    )
    assert [warning["code"] for warning in ada.run(document)["warnings"]] == ["unpriced-model"]


SHOPPING = """
    nodes: {all: {block: flow.each, with: {items: $items, graph: buy, concurrency: 30}}}
    graphs: {buy: {inputs: {item: any}, nodes: {buy: {block: acme.buy, with: {url: $url}, from: {item: inputs.item}}}}}
"""


class Till:
    """Answers that each purchase cost 4 credits, and notes the most that could have been owed at any moment."""

    def __init__(self):
        self.open = self.paid = self.most = 0
        self._lock = threading.Lock()

    def __call__(self, call):
        with self._lock:
            self.open += 1
            self.most = max(self.most, self.paid + 10 * self.open)
        threading.Event().wait(0.03)
        with self._lock:
            self.open, self.paid = self.open - 1, self.paid + 4
        return 4


def test_a_budget_holds_across_a_fan_out_and_the_run_goes_on_after_a_raise(ada, standin):
    till = Till()
    run = ada.start(graph(SHOPPING, items=list(range(30)), url=standin.on("/buy", till)), budget=50)
    eventually(lambda: len(ada.read(run)["waiting_for"]) == 19)

    assert {wait["reason"] for wait in ada.read(run)["waiting_for"]} == {"budget"}
    assert (ada.read(run)["cost"], till.most) == (44, 50)
    assert ada.raw("POST", f"/runs/{run['id']}/budget", json={"budget": 43}).status_code == 409
    ada.act(run, "budget", {"budget": 130})
    assert (ada.ended(run)["cost"], sorted(call.json for call in standin.calls())) == (120, list(range(30)))


@pytest.mark.history("credits")
def test_a_run_waits_for_credit_and_goes_on_after_a_grant(ada, standin):
    ada.put("/credits/overage", {"overage": 1})
    run = ada.run(graph(SHOPPING, items=[1], url=standin.on("/buy", 4)))
    assert ([wait["reason"] for wait in run["waiting_for"]], standin.calls()) == (["credits"], [])
    for _ in range(2):
        ada.raw("POST", "/credits/grants", json={"credits": 10}, headers={"Idempotency-Key": "top-up"})

    assert (ada.wait(run)["status"], ada.get("/credits")["balance"]) == ("completed", 6)


def test_a_graph_can_set_its_own_budget(ada, standin):
    run = ada.run(graph(SHOPPING, items=[1], url=standin.on("/buy", 4)) | {"settings": {"budget": 9.5}})

    assert (run["budget"], run["waiting_for"][0]["reason"]) == (9.5, "budget")


def test_s20_fifty_runs_share_a_balance_through_a_kill(stack, ada, standin):
    ada.post("/credits/grants", {"credits": 100})
    ada.put("/credits/overage", {"overage": 0})
    standin.on("/buy", *[4] * 3, Held(4), 4)
    document = graph(
        "nodes: {buy: {block: acme.buy, with: {url: $url}, retry: {delay: 10ms}}}", url=f"{standin.url}/buy"
    )
    ada.post("/graphs", document)
    with ThreadPoolExecutor(10) as pool:
        runs = list(pool.map(lambda _: ada.post("/runs", {"graph": "test"}), range(50)))
    eventually(lambda: len(standin.calls()) > 5 and list(ada.items("/runs", status="completed")))
    stack.kill("server")

    def at_rest():
        return all(run["finished_at"] or "'credits'" in str(run["waiting_for"]) for run in ada.items("/runs"))

    eventually(lambda: at_rest() and ada.get("/credits")["held"] == 0, 120)
    entries, out = list(ada.items("/credits/ledger")), 0
    for entry in entries[1:]:
        out += entry["amount"] * ((entry["source"] == "available") - (entry["target"] == "available"))
        assert out <= 100
    charges = [(entry["estimated"], entry["amount"]) for entry in entries if entry["kind"] == "settle"]
    done = len(list(ada.items("/runs", status="completed")))
    assert (set(charges), charges.count((False, 4))) == ({(False, 4), (True, 10)}, done)
    assert done < len(standin.calls()) <= len(charges)
    assert 0 <= ada.get("/credits")["balance"] == 100 - out < 10
    for run in runs:
        ada.raw("POST", f"/runs/{run['id']}/cancel")


DIGEST = """
    settings: {budget: 50, on_budget: $policy}
    nodes:
      all: {block: flow.each, with: {items: $items, graph: outer, concurrency: 20, on_item_error: skip}}
      digest: {block: acme.search, reserve: 5, with: {url: $digest, query: all}, after: all}
    outputs: {left_out: all.failures, digest: digest.count}
    graphs:
      outer: {nodes: {agent: {block: flow.call, with: {graph: inner}}}}
      inner: {nodes: {read: {block: acme.search, with: {url: $item, query: one}}}}
"""


def start_digest(ada, standin, policy):
    """Fifty items at 2 credits each, a cap of 50, and 5 kept for the digest."""
    ada.put("/credentials/websearch", {"provider": "websearch", "api_key": "search-key"})
    urls = {name: standin.on(f"/{name}", ["hit"]) for name in ("item", "digest")}
    return ada.start(graph(DIGEST, policy=policy, items=list(range(50)), **urls))


def test_s21_at_its_cap_a_run_can_end_with_a_partial_digest(ada, standin):
    run = ada.ended(start_digest(ada, standin, "fail"))

    assert (run["status"], run["cost"], run["outputs"]["digest"], len(standin.calls("/item"))) == (
        "completed",
        46,
        1,
        22,
    )
    assert [failure["error"]["code"] for failure in run["outputs"]["left_out"]] == ["over-budget"] * 28


def test_s21_or_wait_and_go_on_after_a_raise_without_paying_twice(ada, standin):
    run = start_digest(ada, standin, "wait")
    eventually(lambda: len(ada.read(run)["waiting_for"]) == 20)

    assert (ada.read(run)["cost"], standin.calls("/digest")) == (44, [])
    ada.act(run, "budget", {"budget": 105})
    assert (ada.ended(run)["cost"], len(standin.calls("/item"))) == (102, 50)


def test_a_run_with_no_credit_is_refused_and_the_local_workspace_never_is(stack):
    broke, document = stack.user(overage=0), graph("nodes: {a: {block: flow.value}}")
    broke.post("/graphs", document)
    refused = broke.raw("POST", "/runs", json={"graph": "test"})

    assert (refused.status_code, "perdure credits grant" in refused.text, list(broke.items("/runs"))) == (402, True, [])
    assert stack.operator().get("/credits")["overage"] is None


def test_a_block_can_be_priced_by_run_second_and_byte(ada, standin):
    url = standin.on("/slow", lambda _: time.sleep(0.2))
    document = graph("nodes: {get: {block: http.request, with: {url: $url}, timeout: 30s}}", url=url)

    def price(**rates):
        ada.put("/block-prices", {"block": "http.request", **rates})
        run = ada.run(document)
        return next(ada.items("/credits/ledger", run=run["id"]))["amount"], run["cost"]

    size = len(f'{{"url":"{url}"}}')
    assert (price(run=3), price(run=1, byte=0.5)) == ((3, 3), (1 + size / 2,) * 2)
    held, cost = price(second=10)
    assert (held, 2 <= cost < held) == (300, True)
    ada.send("DELETE", "/block-prices/http.request")
    assert ada.run(document)["cost"] == 0


def test_an_editors_own_server_cannot_report_a_run_past_its_budget(ada, standin):
    ada.with_model(standin, completion("ok", tokens=(999_999_999, 0)))
    bo = ada.member("bo", "editor")
    bo.put(
        "/credentials/openai",
        {"provider": "openai", "api_key": "sk-bos-key", "base_url": f"{standin.url}/v1", "scope": "user"},
    )

    assert bo.run(graph(GENERATE, model=MODEL), budget=10)["cost"] == BOUND


def test_a_call_that_the_runs_deadline_cuts_off_is_not_free(ada, standin):
    document = graph(
        "settings: {timeout: 6s}\nnodes: {buy: {block: acme.buy, with: {url: $url}}}", url=standin.on("/", Held())
    )
    ada.run(document)

    assert ada.ledger() == [("hold", 10), ("settle?", 10)]


def test_a_branch_that_is_not_taken_keeps_no_reserve(ada, standin):
    document = """
        nodes:
          choose: {block: flow.if, with: {left: 1, op: "==", right: 1}}
          taken: {block: acme.buy, with: {url: $url}, after: choose.then}
          other: {block: acme.buy, with: {url: $url}, after: choose.else, reserve: 10}
    """

    assert ada.run(graph(document, url=standin.on("/", 4)), budget=12)["status"] == "completed"


def test_a_price_cut_lets_a_run_at_its_budget_go_on(ada, standin):
    run = ada.run(graph(SHOPPING, items=[1], url=standin.on("/buy", 4)), budget=5)
    ada.put("/block-prices", {"block": "acme.buy", "run": 1})

    assert (run["status"], ada.ended(run)["cost"]) == ("waiting", 1)
