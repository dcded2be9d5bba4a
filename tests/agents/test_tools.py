import json

import pytest

from perdure.testing import Answer
from tests.support.agents import agent, calls, results, transcript
from tests.support.stack import eventually
from tests.support.standin import Held, Reply

ADD = "add: {block: math.calculate, with: {op: add}}"
REFUND = "refund: {block: http.request, with: {method: POST, url: $url}, parameters: {body.amount: number}%s}"


def refund(amount):
    return ("refund", {"body": {"amount": amount}})


def paid(standin):
    return sorted(call.json["amount"] for call in standin.calls())


@pytest.mark.history("agent")
def test_each_turn_and_call_is_a_step_and_a_tools_outputs_flow_down_its_wires(ada, model):
    model.script(
        calls(("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4}), tokens=(100, 10)), Answer("Ten.", tokens=(200, 10))
    )
    run = ada.run(agent(ADD, outputs="sums: {source: add.result, collect: true}, turns: clerk.turns"))

    assert (run["outputs"], run["cost"]) == ({"text": "Ten.", "sums": [3, 7], "turns": 2}, 5)
    steps = [(step["id"], step["block"], step["cost"]) for step in ada.steps(run)]
    assert steps == [
        ("clerk:1", "ai.agent", 0),
        ("clerk:1.turn-1", "ai.turn", 2),
        ("clerk:1.add:1", "math.calculate", 0),
        ("clerk:1.add:2", "math.calculate", 0),
        ("clerk:1.turn-2", "ai.turn", 3),
    ]
    [tool] = model.requests[0].tools
    assert (tool.name, list(tool.schema["properties"])) == ("add", ["a", "b"])
    assert results(model.requests[1]) == ['{"result":3}', '{"result":7}']
    kinds = [entry["kind"] for entry in transcript(ada, run)]
    assert kinds == ["setup", "objective", "reply", "result", "result", "reply", "end"]
    assert "calls add" in ada.cli("transcript", run["id"][:8]).stdout


def test_a_model_can_override_no_constant_or_wire_and_writes_no_template(ada, model, standin):
    tools = """
        pay: {block: http.request, with: {method: POST, url: $url}, from: {body.order: inputs.order}, parameters: {body.amount: number, body.why: {type: string, default: none}}},
        say: {block: text.template, with: {template: "{{ who }}: {{ what }}"}, from: {values.who: inputs.order}},
        free: {block: text.template}
    """
    attempts = [
        ("pay", {"body": {"amount": 1, "order": "B"}}),
        ("pay", {"url": "http://127.0.0.1:1", "body": {"amount": 1}}),
    ]
    attempts += [("say", {"values": {"who": "B", "what": "x"}}), ("pay", {"body": {"amount": 5}})]
    model.script(
        calls(*attempts, ("say", {"values": {"what": "{{ 6 * 7 }}"}}), ("free", {"template": "{{ 6 * 7 }}"})), "Done."
    )
    ada.run(agent(tools, "inputs: {order: string}", url=standin.on("/", "ok")), {"order": "A"})

    assert [call.json for call in standin.calls()] == [{"order": "A", "amount": 5, "why": "none"}]
    assert ["was not run" in text for text in results(model.requests[1])[:3]] == [True] * 3
    assert results(model.requests[1])[3:] == ['{"status":200,"body":"ok"}', "A: {{ 6 * 7 }}", "{{ 6 * 7 }}"]


def test_calls_run_side_by_side_up_to_their_nodes_concurrency(ada, model, standin):
    held = Held("ok")
    model.script(calls(*map(refund, range(5))), "Done.")
    run = ada.start(agent(REFUND % ", concurrency: 3", url=standin.on("/", held)))
    eventually(lambda: len(standin.calls()) == 3)

    assert len(ada.steps(run, node="refund")) == 3
    held.release()
    assert (ada.ended(run)["status"], paid(standin)) == ("completed", [0, 1, 2, 3, 4])


@pytest.mark.history("agent-approvals")
def test_s3_each_answer_reaches_its_own_call(ada, model, standin):
    model.script(calls(refund(10), refund(20), refund(30)), "Done.")
    run = ada.start(agent(REFUND % ", approval: {editable: true}", url=standin.on("/", lambda call: call.json)))
    asked = {approval["data"]["body"]["amount"]: approval for approval in ada.pending(run, 3)}
    ada.decide(asked[30], data=asked[30]["data"] | {"body": {"amount": 25}})
    ada.decide(asked[20], False, comment="Not ours.")
    ada.decide(asked[10])

    assert (ada.ended(run)["status"], paid(standin), len(model.requests)) == ("completed", [10, 25], 2)
    ten, twenty, thirty = results(model.requests[1])
    assert (json.loads(ten)["body"], twenty) == ({"amount": 10}, "ada rejected the step: Not ours. [rejected]")
    assert thirty.startswith('A person changed these inputs before approving the call: {"body": {"amount": 25}}')


def test_s5_an_approval_inside_a_tool_is_waited_for_across_a_restart(stack, ada, model):
    more = """graphs:
      ask:
        description: Ask the manager.
        inputs: {amount: {type: number, description: In euros.}, shop: string}
        nodes: {manager: {block: human.approve, from: {data: inputs.amount}}}
        outputs: {rejected: manager.rejected, reason: manager.comment}"""
    model.script(calls(("ask", {"inputs": {"amount": 50}})), "Sorry.")
    run = ada.run(agent("ask: {block: flow.call, with: {graph: ask, inputs: {shop: ours}}}", more))
    stack.kill("server")
    assert (ada.read(run)["status"], len(model.requests)) == ("waiting", 1)
    ada.decide(ada.pending(run)[0], False, comment="Too late.")

    assert ada.ended(run)["outputs"] == {"text": "Sorry."}
    assert results(model.requests[1]) == ['{"outputs":{"rejected":50,"reason":"Too late."}}']
    [tool] = model.requests[0].tools
    offered = tool.schema["properties"]["inputs"]["properties"]
    assert (tool.description, offered) == (
        "Ask the manager.",
        {"amount": {"type": "number", "description": "In euros."}},
    )


MALFORMED = [
    (calls(("refund", '{"body": {"amount": 1')), "not valid JSON"),
    (calls(("refund", "null")), "must be a JSON object"),
    (calls(("refund", {"body": {"amount": "ten"}})), "$.body.amount: 'ten' is not of type 'number'"),
    (calls(("refnd", {})), 'Did you mean "refund"'),
    (Answer(""), "Your reply was empty"),
]


@pytest.mark.parametrize("name", ["compatible/m", "anthropic/claude-sonnet-4-5"])
def test_s27_a_malformed_call_is_never_run_and_the_model_is_told_why(ada, model, standin, name):
    model.script(*(reply for reply, _ in MALFORMED), calls(refund(10)), "Done.")
    run = ada.run(agent(REFUND % "", url=standin.on("/", "ok"), model=name))

    assert (run["outputs"], paid(standin)) == ({"text": "Done."}, [10])
    for request, (_, told) in zip(model.requests[1:], MALFORMED, strict=False):
        assert told in request.messages[-1].text


@pytest.mark.parametrize(
    ("reply", "code", "turns"),
    [
        (calls(("refund", '{"body": {"amount": NaN}}')), "bad-tool-call", 3),
        (Answer(" "), "empty-reply", 3),
        (calls(refund(1)), "max-turns", 4),
        (Answer("Half", calls=[refund(1)], ending="cut-off"), "cut-off", 1),
        (Answer("No.", ending="refused"), "model-refused", 1),
    ],
    ids=["bad", "empty", "endless", "cut off", "refused"],
)
def test_s27_what_is_no_answer_ends_in_a_named_failure(ada, model, standin, reply, code, turns):
    model.script(reply)
    run = ada.run(agent(REFUND % "", url=standin.on("/", "ok"), max_repairs=2, max_turns=4))

    assert ([(error["code"], error["node"]) for error in run["errors"]], run["outputs"]) == ([(code, "clerk")], {})
    assert (len(model.requests), len(standin.calls())) == (turns, 3 * (code == "max-turns"))


def test_a_tools_failure_goes_to_the_model_and_an_unknown_outcome_to_a_person(ada, model, standin):
    model.script(calls(refund(1)), calls(refund(2)), "Done.")
    run = ada.run(agent(REFUND % "", url=standin.on("/", Reply(400, "No such order."), Reply(500))))

    assert ("No such order." in results(model.requests[1])[0], len(model.requests)) == (True, 2)
    ada.act(run, f"steps/{run['waiting_for'][0]['step']}/resolve", {"action": "done", "outputs": {"body": "paid"}})
    assert (ada.ended(run)["errors"], results(model.requests[2]), paid(standin)) == ([], ['{"body":"paid"}'], [1, 2])


def test_an_agent_is_a_tool_of_another_and_lends_its_own_tools_their_wires(ada, model):
    more = "inputs: {base: number}\nnodes: {add: {block: math.calculate, with: {op: add}, from: {a: inputs.base}}}"
    helper = "helper: {block: ai.agent, with: {model: compatible/m}, tools: [add], parameters: {prompt: string}}"
    model.script(calls(("helper", {"prompt": "Add 2."})), calls(("add", {"b": 2})), "It is 42.", "Done.")
    run = ada.run(agent(helper, more), {"base": 40})

    assert (run["outputs"], model.requests[1].messages[0].text) == ({"text": "Done."}, "Add 2.")
    assert [results(request) for request in model.requests[2:]] == [
        ['{"result":42}'],
        ['{"text":"It is 42.","turns":2}'],
    ]


def test_calls_are_undone_if_the_run_fails_later(ada, model, standin):
    undo = ", undo: {block: http.request, with: {method: DELETE, url: $url}, from: {body: refund.inputs.body}}"
    model.script(calls(refund(1)), calls(refund(2)), "Done.")
    ada.run(agent(REFUND % undo, "nodes: {oops: {block: flow.fail, after: clerk}}", url=standin.on("/", "ok")))

    assert [(call.method, call.json["amount"]) for call in standin.calls()] == [
        ("POST", 1),
        ("POST", 2),
        ("DELETE", 2),
        ("DELETE", 1),
    ]


def test_thinking_goes_back_unchanged_and_images_stay_with_the_objective(ada, model):
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
    model.script(calls(("add", {"a": 1, "b": 2}), thinking="One and two."), "Three.")
    document = agent(
        ADD,
        "inputs: {photo: file}",
        node="from: {images.0: inputs.photo}",
        model="anthropic/claude-sonnet-4-5",
        reasoning="low",
        max_tokens=4000,
    )
    run = ada.run(document, {"photo": {"name": "p.png", "base64": pixel}})

    assert (run["outputs"], [request.refusal for request in model.requests]) == ({"text": "Three."}, [None, None])
    assert "One and two." in str(model.requests[1].messages[1].native)
    assert [len(request.messages[0].images) for request in model.requests] == [1, 1]
    assert "cache_control" in str(model.requests[1].body)


def test_a_model_is_not_offered_what_is_the_authors_to_decide(ada, model):
    ada.run(agent("ask: {block: ai.generate, with: {model: compatible/m}}, get: {block: http.request}"))
    offered = [list(tool.schema["properties"]) for tool in model.requests[0].tools]

    assert offered == [["prompt", "system", "images"], ["method", "url", "query", "headers", "body"]]
