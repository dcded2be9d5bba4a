import base64
import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx2
from websockets.sync.client import connect

from tests.support.stack import graph

ECHO = graph(
    "inputs: {it: any}\nnodes: {same: {block: flow.value, from: {value: inputs.it}}}\noutputs: {it: same.value}"
)
ASK = graph("nodes: {ask: {block: human.approve}, then: {block: flow.value, after: ask}}")


def stored(stack, user):
    tables = ("graph_versions", "runs", "credentials", "prices", "block_prices", "ledger", "chunks", "api_keys")
    return [
        stack.sql(f"SELECT count(*) FROM {table} WHERE workspace_id = $1", user.workspace)[0][0] for table in tables
    ]


def socket_url(user, run, after=0):
    return f"{user.url.replace('http', 'ws')}/api/v1/runs/{run['id']}/events?after={after}"


def test_the_same_content_is_the_same_version_and_the_last_saved_is_the_default(ada):
    reordered, changed = dict(reversed(ECHO.items())), ECHO | {"description": "Changed."}

    assert [ada.post("/graphs", document)["version"] for document in (ECHO, reordered, changed, ECHO)] == [1, 1, 2, 1]
    assert ada.post("/runs", {"graph": "test", "inputs": {"it": 1}})["version"] == 1
    assert ada.get("/graphs/test", version=2)["document"] == changed


def test_an_idempotency_key_starts_one_run_however_it_races(ada):
    ada.post("/graphs", ECHO)

    def start(value):
        return ada.raw("POST", "/runs", {"Idempotency-Key": "k"}, json={"graph": "test", "inputs": {"it": value}})

    with ThreadPoolExecutor(6) as pool:
        assert len({response.json()["id"] for response in pool.map(start, [1] * 6)}) == 1
    assert (start(2).status_code, len(list(ada.items("/runs")))) == (409, 1)


def test_values_come_back_exactly(ada):
    value = {
        "z": "nul \0, {{ x }}, \u2028, 😀",
        "a": [1.0, 1, True, None, 10**30, -0.0],
        "ref": {"ref": "x", "missing": "y"},
    }
    run = ada.run(ECHO, {"it": value})

    assert json.dumps([run["inputs"], run["outputs"], ada.steps(run)[0]["outputs"]["value"]]) == json.dumps(
        [{"it": value}] * 2 + [value]
    )


def test_the_deepest_value_allowed_crosses_a_fan_out(ada):
    deep = json.loads("[" * 90 + "]" * 90)
    run = ada.run(
        graph("""
        inputs: {it: any}
        nodes: {all: {block: flow.each, with: {graph: same}, from: {items.0: inputs.it}}}
        outputs: {it: all.results.0.it}
        graphs: {same: {inputs: {item: any}, nodes: {}, outputs: {it: inputs.item}}}
    """),
        {"it": deep},
    )

    assert run["outputs"] == {"it": deep}


def test_a_file_is_stored_with_its_run_and_only_its_workspace_can_use_it(stack, ada):
    document = graph(
        "inputs: {f: file}\nnodes: {read: {block: csv.read, from: {file: inputs.f}}}\noutputs: {rows: read.rows}"
    )
    run = ada.run(document, {"f": {"name": "a.csv", "base64": base64.b64encode(b"a,b\n1,2").decode()}})
    stranger = stack.user()
    stranger.post("/graphs", document)

    assert ada.run(document, run["inputs"])["outputs"] == run["outputs"] == {"rows": [{"a": "1", "b": "2"}]}
    assert stranger.raw("POST", "/runs", json={"graph": "test", "inputs": run["inputs"]}).status_code == 422


BAD = [
    ("POST", "/graphs", b"nodes: [", 422, "not valid YAML"),
    ("POST", "/graphs", json.dumps(graph("nodes: {a: {block: nope.nope}}")), 422, "1 problem"),
    ("POST", "/graphs", b"#" * 5_000_001, 422, "larger than 5 MB"),
    ("POST", "/runs", b"{", 422, "not valid JSON"),
    ("POST", "/runs", b"[]", 422, "not a JSON object"),
    ("POST", "/runs", b"[" * 100_000, 422, "nested more than 100"),
    ("POST", "/runs", '{"graph": "nope"}', 404, 'no graph "nope"'),
    ("POST", "/runs", '{"graph": "test"}', 422, 'input "it" is missing'),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": 1, "et": 1}}', 422, 'no input "et"'),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": NaN}}', 422, "not finite"),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": "\\ud83d"}}', 422, "not valid Unicode"),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": 1}, "budget": -1}', 422, "budget: -1 is too small"),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": 1}, "budgte": 1}', 422, "budgte"),
    ("POST", "/runs", '{"graph": "test", "inputs": {"it": 1}, "imitate": "openai/x"}', 422, "goes with"),
    ("POST", "/runs", '{"graph": "te\\u0000st", "version": 99999999999}', 422, "cannot be a name"),
    ("GET", "/runs/not-an-id", None, 422, "run_id"),
    ("GET", f"/runs/{uuid4()}?wait=nan", None, 422, "wait"),
    ("GET", "/runs?cursor=WzFd", None, 422, "cursor"),
    ("GET", "/runs?graph=%00", None, 422, "NUL"),
    ("GET", "/nope", None, 404, "Not Found"),
    ("PUT", "/prices", '{"model": "openai/x", "input": -1, "output": 1}', 422, "too small"),
    ("PUT", "/prices", '{"model": "openai/x", "input": NaN, "output": 1}', 422, "not finite"),
    ("PUT", "/prices", '{"model": "x", "input": 1, "output": 1}', 422, "not a model"),
    ("PUT", "/prices", '{"model": "openai/x", "input": 1e999, "output": 1}', 422, "not finite"),
    ("PUT", "/block-prices", '{"block": "http.request", "second": -1}', 422, "too small"),
    ("PUT", "/block-prices", '{"block": "flow.if", "run": 1}', 422, "always free"),
    ("PUT", "/block-prices", '{"block": "http.reqest", "run": 1}', 422, 'Did you mean "http.request"'),
    ("POST", "/credits/grants", '{"credits": 0}', 422, "too small"),
    ("POST", "/credits/grants", '{"credits": -5}', 422, "too small"),
    ("POST", "/credits/grants", '{"credits": 1e-9}', 422, "too small"),
    ("POST", "/credits/grants", '{"credits": 1e18}', 422, "too large"),
    ("POST", "/credits/grants", '{"credits": "5"}', 422, "credits"),
    ("POST", "/credits/grants", '{"credits": true}', 422, "credits"),
    ("POST", "/credits/grants", '{"credits": 1, "note": "\\u0000"}', 422, "note"),
    ("PUT", "/credits/overage", '{"overage": -1}', 422, "too small"),
    ("POST", "/credits/checkout", '{"credits": 500}', 422, "cannot be bought here"),
    ("GET", "/credits/statement?since=yesterday", None, 422, "since"),
    ("GET", "/credits/usage?until=1798761600", None, 422, "must be a date"),
    ("GET", "/credits/usage?until=0001-01-01", None, 422, "between the years"),
    ("POST", "/keys", '{"name": "k", "scopes": ["all"]}', 422, "scopes"),
    ("POST", "/keys", '{"name": "k", "expires_in": "0s"}', 422, "expires_in"),
    ("PUT", "/credentials/x", '{"provider": "http", "hosts": ["a.test"], "password": "sk-hidden"}', 422, "both"),
    ("PUT", "/credentials/x", '{"provider": "http", "hosts": ["a.test"], "headers": "sk-hidden"}', 422, "object"),
    ("PUT", "/credentials/x", '{"provider": "http", "hosts": ["a.test"], "oauth": ["sk-hidden"]}', 422, "object"),
    ("PUT", "/credentials/x", '{"provider": "openai", "headers": {"X": "sk-hidden"}}', 422, "takes api_key"),
    ("PUT", "/credentials/x", '{"provider": "openai", "base_url": "https://u:sk-hidden@a.test"}', 422, "cannot hold"),
    ("PUT", "/credentials/x", '"sk-hidden"', 422, "not a JSON object"),
    ("PUT", "/credentials/x", '{"provider": "opneai", "api_key": "sk-hidden"}', 422, 'Did you mean "openai"'),
    ("PUT", "/credentials/x", '{"provider": "http", "api_key": "sk-hidden"}', 422, "needs hosts"),
    (
        "PUT",
        "/credentials/x",
        '{"provider": "http", "api_key": "sk-hidden", "hosts": ["https://a.test"]}',
        422,
        "not a host",
    ),
    ("PUT", "/credentials/x", '{"provider": "openai", "api_key": "sk-hidden\\nmore"}', 422, "one line"),
    ("PUT", "/credentials/x", '{"provider": "openai", "apikey": "sk-hidden"}', 422, "apikey"),
    ("PUT", "/credentials/%2E%2E", '{"provider": "openai", "api_key": "sk-hidden"}', 422, "cannot be a name"),
]


def test_bad_requests_get_their_cause_and_store_nothing(stack, ada):
    ada.post("/graphs", ECHO)
    before = stored(stack, ada)
    for method, path, content, status, cause in BAD:
        response = ada.raw(method, path, {"Content-Type": "application/json"}, content=content)

        assert (response.status_code, cause in response.json()["message"]) == (status, True), (path, response.text)
        assert "sk-hidden" not in response.text
    assert stored(stack, ada) == before


def test_a_run_is_refused_for_a_missing_or_mismatched_credential_with_the_command_that_adds_it(ada):
    ada.put("/credentials/shop", {"provider": "openai", "api_key": "sk-not-for-shops"})
    ada.post(
        "/graphs",
        graph("""
        nodes:
          write: {block: ai.generate, with: {model: groq/x, prompt: Go}}
          pay: {block: http.request, credential: shop, with: {url: "http://127.0.0.1:1/"}}
    """),
    )
    problems = ada.raw("POST", "/runs", json={"graph": "test"}).json()["problems"]

    hints = ["perdure credential set groq", "perdure credential set NAME --provider http --host HOST"]
    assert ([problem["hint"].partition("it with: ")[2] for problem in problems], list(ada.items("/runs"))) == (
        hints,
        [],
    )


def test_lists_page_without_gap_or_repeat(ada):
    ids = [ada.start(ECHO, {"it": n})["id"] for n in range(5)]

    assert [run["id"] for run in ada.items("/runs", limit=2)] == ids[::-1]


def test_events_resume_without_gap_or_repeat_across_a_restart_on_either_transport(stack, ada):
    run = ada.run(ASK)
    auth = {"Authorization": f"Bearer {ada.key}"}
    with httpx2.stream("GET", f"{ada.url}/api/v1/runs/{run['id']}/events", headers=auth, trust_env=False) as response:
        lines = response.iter_lines()
        head = [json.loads(line[5:]) for line in (next(lines) for _ in range(6)) if line.startswith("data:")]
    stack.kill("server")
    with connect(socket_url(ada, run, after=head[-1]["id"]), additional_headers=auth, proxy=None) as socket:
        ada.decide(ada.pending(run)[0])
        live = [json.loads(message) for message in socket]
    resumed = ada.raw("GET", f"/runs/{run['id']}/events", {"Last-Event-ID": str(head[-1]["id"])}).text

    assert head + live == ada.log(run)
    assert [event["id"] for event in head + live] == list(range(1, len(head + live) + 1))
    assert [json.loads(line[5:]) for line in resumed.splitlines() if line.startswith("data:")] == live
    assert live[-1]["type"] == "run.completed"


def test_the_docs_page_and_the_block_list_are_served(ada):
    assert httpx2.get(f"{ada.url}/docs", trust_env=False).status_code == 200
    assert {"flow.if", "acme.search"} <= {block["id"] for block in ada.items("/blocks")}
