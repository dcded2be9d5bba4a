import json

from tests.support.agents import agent, calls, results
from tests.support.stack import ROOT, graph

SHOP = """
    nodes:
      find: {block: http.request, credential: shop, with: {url: $url}}
      double: {block: math.calculate, with: {op: multiply, b: 2}, from: {a: find.body.items.0.price}}
      nap: {block: flow.sleep, with: {duration: 3d}, from: {value: double.result}}
      news: {block: flow.wait, with: {signal: news}}
      pay: {block: acme.buy, with: {url: $url}, from: {item: nap.value}, approval: true, after: news.payload, sample: {paid: 7}}
    outputs: {double: nap.value, paid: pay.paid, status: find.status}
"""


def test_a_dry_run_sends_nothing_needs_no_credential_or_credit_and_waits_for_nothing(stack, standin):
    broke = stack.user(overage=0)
    run = broke.run(graph(SHOP, url=standin.on("/", 4)), dry_run=True)

    assert (run["status"], run["outputs"]) == ("completed", {"double": 2, "paid": 7, "status": 200})
    assert (run["dry_run"], run["cost"], run["estimate"]) == (True, 0, 10)
    assert (standin.calls(), broke.ledger(), broke.approvals(run, None)) == ([], [], [])
    again = broke.ended(broke.act(run, "retry", {"from": "pay"}))
    assert (again["dry_run"], again["status"], standin.calls()) == (True, "completed", [])


def test_every_example_can_be_rehearsed_by_a_newcomer(ada):
    for name, given in {"refund": ["ticket=Broken"], "research": ["question=Why?"], "digest": []}.items():
        done = ada.cli("run", ROOT / f"examples/{name}.yaml", "--dry-run", "--json", *(f"-i{pair}" for pair in given))

        assert (done.returncode, "would cost at most" in done.stderr) == (0, True), done.stderr
        assert json.loads(done.stdout)["estimate"] > 0


def test_a_model_imitates_what_has_no_sample_and_only_it_is_paid(ada, model, standin):
    model.script(json.dumps({"status": 200, "headers": {}, "body": {"items": [{"price": 21}]}}))
    run = ada.run(graph(SHOP, url=standin.on("/", 4)), dry_run=True, imitate="compatible/m")

    assert (run["outputs"]["double"], run["estimate"], standin.calls()) == (42, 10, [])
    assert "body.items.0.price" in model.requests[0].messages[0].text
    assert [(entry["block"], entry["kind"]) for entry in ada.items("/credits/ledger")][1] == ("ai.extract", "settle")


def test_under_imitation_an_agent_takes_real_turns_with_imitated_tools(ada, model, standin):
    model.script(calls(("pay", {})), "Paid.")
    tool = "pay: {block: http.request, with: {method: POST, url: $url}, sample: {body: made up}}"
    run = ada.run(agent(tool, url=standin.on("/", 4), model="openai/gpt-5-mini"), dry_run=True, imitate="compatible/m")

    assert (run["outputs"], results(model.requests[1]), standin.calls()) == (
        {"text": "Paid."},
        ['{"body":"made up"}'],
        [],
    )


def test_made_up_values_fit_templates_sub_graphs_and_formats_or_the_error_says_what_to_pin(ada):
    document = """
        nodes:
          get: {block: http.request, with: {url: "https://a.test"}}
          greet: {block: text.template, with: {template: "{{ u.name.upper() }} {{ u.tags[0] }}"}, from: {values.u: get.body}}
          call: {block: flow.call, with: {graph: inner}}
          sum: {block: math.calculate, with: {op: add, b: 1}, from: {a: call.outputs.it.count}}
          where: {block: ai.generate, with: {model: ollama/x, prompt: Where}}
          there: {block: http.request, from: {url: where.text}}
          read: {block: files.read, with: {path: a.png}}
          look: {block: ai.agent, with: {model: ollama/x, prompt: Look}, from: {images.0: read.file}}
          rows: {block: csv.read, from: {file: read.file}}
        outputs: {text: greet.text, sum: sum.result, status: there.status, seen: look.text, why: rows.error.message}
        graphs: {inner: {nodes: {get: {block: http.request, with: {url: "https://a.test"}}}, outputs: {it: get.body}}}
    """
    outputs = ada.run(graph(document), dry_run=True)["outputs"]

    assert "a `sample`" in outputs.pop("why")
    assert outputs == {"text": "SAMPLE sample", "sum": 2, "status": 200, "seen": "sample"}
