import csv
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stack import eventually, graph, unique
from tests.support.standin import Held, completion

SPEND = """
    name: $name
    nodes:
      write: {block: ai.generate, with: {model: openai/gpt-5-mini, prompt: Go, max_tokens: 50}}
      buy: {block: acme.buy, with: {url: $url}, after: write}
"""


@pytest.fixture
def spend(ada, standin):
    """Runs a graph whose model call costs 3 credits, and whose purchase 4."""
    ada.with_model(standin, completion("ok"))
    return lambda name="test": ada.run(graph(SPEND, name=name, url=standin.on("/buy", 4)))


@pytest.fixture
def on_tier(stack):
    def make(**terms):
        stack.operator().put(f"/tiers/{(tier := unique('tier'))}", terms)
        return stack.user(tier=tier)

    return make


def test_cost_shows_by_step_run_graph_block_and_model(ada, spend):
    run, _, _ = map(spend, "abb")

    def usage(by, **period):
        return [(row["name"], row["cost"], row["runs"]) for row in ada.items("/credits/usage", by=by, **period)]

    steps = [(step["cost"], step["model"], step["usage"]) for step in ada.steps(run)]
    assert (run["cost"], steps) == (
        7,
        [(3, "openai/gpt-5-mini", {"input_tokens": 100, "output_tokens": 20, "cached_tokens": 0}), (4, None, None)],
    )
    assert usage("graph") == [("b", 14, 2), ("a", 7, 1)]
    assert usage("model") == [(None, 12, 3), ("openai/gpt-5-mini", 9, 3)]
    assert usage("block") == [("acme.buy", 12, 3), ("ai.generate", 9, 3)]
    assert usage("run", until=run["finished_at"]) == [(run["id"], 7, 1)]


def test_a_refund_counts_once_and_never_passes_the_cost(ada, spend):
    run = spend()

    def refund(key, **terms):
        return ada.raw(
            "POST", "/credits/refunds", {"Idempotency-Key": key}, json={"run": run["id"], **terms}
        ).status_code

    assert [refund("a", step="write:1", credits=1) for _ in range(2)] == [200, 200]
    assert (refund("b", credits=6.5), refund("b", step="nope:1"), ada.read(run)["cost"]) == (422, 404, 6)
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(refund, "cde")) == [200, 409, 409]
    assert (ada.get("/credits")["balance"], [step["cost"] for step in ada.steps(run)]) == (0, [0, 0])


def test_the_statement_adds_up_and_no_cell_of_text_is_a_formula(ada, spend):
    notes = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "\t=1", 'a,"b"\r\n=1', "Café"]
    for note in notes:
        ada.post("/credits/grants", {"credits": 1.000001, "note": note})
    run = spend()
    ada.post("/credits/refunds", {"run": run["id"], "credits": 2})
    rows = list(
        csv.DictReader(io.StringIO(ada.raw("GET", "/credits/statement").content.decode("utf-8-sig"), newline=""))
    )

    assert [row["note"] for row in rows[:9]] == [f"'{note}" for note in notes[:6]] + ["\t'=1", 'a,"b"\r\n\'=1', "Café"]
    tail = [(row["kind"], row["credits in"], row["credits out"], row["balance"]) for row in rows[9:]]
    assert tail == [("settle", "", "3", "6.000009"), ("settle", "", "4", "2.000009"), ("refund", "2", "", "4.000009")]
    later = ada.cli("credits", "statement", "--since", run["finished_at"]).stdout.splitlines()
    assert [line.split(",")[4] for line in later[1:]] == ["4.000009"]


def test_on_a_tier_only_operators_keep_the_books_and_its_rate_applies(stack, standin, on_tier):
    tenant, operator = on_tier(rate=1.5), stack.operator()
    changes = [
        ("POST", "/credits/grants", {"credits": 20}),
        ("PUT", "/credits/overage", {"overage": 0}),
        ("PUT", "/prices", {"model": "openai/x", "input": 0, "output": 0}),
        ("PUT", "/block-prices", {"block": "acme.poll", "run": 0}),
    ]
    for method, path, body in changes:
        assert tenant.raw(method, path, json=body).status_code == 403
        operator.send(method, path, body, {"workspace": tenant.workspace_name})
    run = tenant.run(graph("nodes: {buy: {block: acme.buy, with: {url: $url}}}", url=standin.on("/buy", 4)))

    assert tenant.ledger() == [("grant", 20), ("hold", 15), ("settle", 6), ("release", 9)]
    assert tenant.raw("POST", "/credits/refunds", json={"run": run["id"]}).status_code == 403
    assert tenant.audit("credits.granted") == [("owner", "credits.granted", "")]


def test_the_operators_prices_hold_on_a_tier_and_nowhere_else(stack, ada, on_tier):
    price = {"model": f"openai/{unique('model')}", "input": 1, "output": 2}
    stack.operator().put("/prices", price)

    assert [price in list(user.items("/prices")) for user in (on_tier(), ada)] == [True, False]


def test_a_tier_limits_runs_at_once_however_they_race_and_waiting_ones_take_no_room(on_tier, standin):
    tenant, held = on_tier(concurrent_runs=2), Held({})
    asking = tenant.run(graph("name: ask\nnodes: {ask: {block: human.approve}}"))
    eventually(lambda: tenant.stack.sql("SELECT parked FROM runs WHERE id = $1", asking["id"])[0][0])
    tenant.post("/graphs", graph("nodes: {get: {block: http.request, with: {url: $url}}}", url=standin.on("/", held)))
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: tenant.raw("POST", "/runs", json={"graph": "test"}), range(6)))

    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 4
    held.release()
    tenant.ended(next(reply.json() for reply in replies if reply.is_success))
    assert tenant.raw("POST", "/runs", json={"graph": "test"}).status_code == 200


def test_a_tier_limits_requests_across_keys_and_spares_other_workspaces(ada, on_tier):
    tenant = on_tier(requests_per_minute=4)
    bo = tenant.member("bo")
    replies = [user.raw("GET", "/runs") for user in (tenant, bo, tenant, bo, tenant, ada)]

    assert [reply.status_code for reply in replies] == [200, 200, 200, 429, 429, 200]
    assert 0 < int(replies[3].headers["Retry-After"]) <= 15
