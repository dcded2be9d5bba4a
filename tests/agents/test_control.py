import threading

import pytest

from perdure.testing import Answer, Failure
from tests.support.agents import agent, calls, transcript
from tests.support.stack import eventually, graph
from tests.support.standin import Held, Reply

POST = "post: {block: http.request, with: {method: POST, url: $url}, parameters: {body: any}%s}"
GENERATE = (
    "nodes: {write: {block: ai.generate, with: $given, retry: {attempts: 2, delay: 10ms}}}\noutputs: {text: write.text}"
)


def post(body):
    return calls(("post", {"body": [body]}), tokens=(100, 10))


def generate(**given):
    return graph(GENERATE, given={"model": "compatible/m", "prompt": "Go", "max_tokens": 50} | given)


def test_a_paused_agent_takes_no_turn_and_is_given_a_message_after_its_results(ada, model, standin):
    held = Held("ok")
    model.script(post(1), "Done.")
    run = ada.start(agent(POST % "", url=standin.on("/", held)))
    eventually(standin.calls)
    ada.act(run, "pause")
    for _ in range(2):
        ada.raw("POST", f"/runs/{run['id']}/messages", {"Idempotency-Key": "k"}, json={"text": "In \0 French."})
    held.release()
    eventually(lambda: ada.steps(run, node="post", status="completed"))
    assert len(model.requests) == 1
    ada.act(run, "resume")
    ada.ended(run)

    assert [message.role for message in model.requests[1].messages] == ["user", "assistant", "tool", "user"]
    assert model.requests[1].messages[-1].text == "In \0 French."
    assert ada.raw("POST", f"/runs/{run['id']}/messages", json={"text": "More."}).status_code == 409


def test_a_message_that_comes_during_the_last_turn_is_not_lost(ada, model):
    model.script(held := Held("In English."), "En français.")
    run = ada.start(agent())
    eventually(lambda: model.requests)
    assert ada.cli("say", run["id"][:8], "In French.").returncode == 0
    held.release()

    assert ada.ended(run)["outputs"] == {"text": "En français."}
    assert [message.text for message in model.requests[1].messages] == ["Do the job.", "In English.", "In French."]


@pytest.mark.history("agent-deadline")
def test_max_time_withdraws_an_approval_and_the_failure_can_be_handled(ada, model, standin):
    model.script(post(1))
    document = agent(
        POST % ", approval: true", outputs="why: clerk.error.code", url=standin.on("/", "ok"), max_time="3s"
    )
    run = ada.ended(ada.start(document))

    assert (run["status"], run["outputs"], ada.approvals(run), standin.calls()) == (
        "completed",
        {"why": "max-time"},
        [],
        [],
    )


def test_an_agent_waits_at_the_budget_and_goes_on_without_paying_twice(ada, model, standin):
    model.script(*(Answer(calls=[("post", {"body": [n]})], tokens=(1000, 10)) for n in range(3)), "Done.")
    run = ada.run(agent(POST % "", url=standin.on("/", "ok")), budget=35)

    assert ([wait["reason"] for wait in run["waiting_for"]], run["cost"]) == (["budget"], 22)
    ada.act(run, "messages", {"text": "Wrap up."})
    ada.act(run, "budget", {"budget": 100})
    assert (ada.ended(run)["status"], len(model.requests), len(standin.calls())) == ("completed", 4, 3)
    assert model.requests[2].messages[-1].text == "Wrap up."


def test_a_cancel_closes_the_stream_and_frees_its_hold(ada, model):
    model.script(Answer("word " * 2000, pause=0.05))
    run = ada.start(agent())
    eventually(lambda: [event for event in ada.log(run) if event["type"] == "step.tokens"])
    ada.act(run, "cancel")

    assert (ada.ended(run)["status"], ada.get("/credits")["held"]) == ("cancelled", 0)
    assert eventually(lambda: model.requests[0].abandoned)
    assert {step["status"] for step in ada.steps(run)} == {"cancelled"}


def test_a_retry_asks_and_sends_nothing_again_and_remembers_what_a_person_said(ada, model, standin):
    held = Held("ok")
    model.script(post(1), post(2), Failure(400), "Done.")
    first = ada.start(agent(POST % "", url=standin.on("/", held)))
    eventually(standin.calls)
    ada.act(first, "messages", {"text": "Hurry."})
    held.release()
    assert ada.ended(first)["status"] == "failed"
    second = ada.ended(ada.act(first, "retry"))

    assert (second["outputs"], len(model.requests), len(standin.calls())) == ({"text": "Done."}, 4, 2)
    assert model.requests[3].messages == model.requests[2].messages
    assert [entry["kind"] for entry in transcript(ada, second)].count("person") == 1


def test_an_agent_that_is_run_afresh_does_not_repeat_an_effect(ada, model, standin):
    model.script(post(1), "First.", post(1), "Second.")
    first = ada.run(agent(POST % "", url=standin.on("/", "ok")))
    second = ada.ended(ada.act(first, "retry", {"from": "clerk"}))

    assert (second["outputs"], len(standin.calls())) == ({"text": "Second."}, 1)


def test_tokens_stream_as_events_and_a_secret_split_between_two_is_in_none(ada, model):
    text = "The key is sk-model-key, and that is all that I know about it. " * 3
    model.script(Answer(text, pause=0.03))
    run = ada.run(generate())
    pieces = [event["data"]["text"] for event in ada.log(run) if event["type"] == "step.tokens"]

    assert (len(pieces) > 1, "".join(pieces)) == (True, text.replace("sk-model-key", "[secret]"))


def test_a_fallback_of_another_provider_takes_over_once_retries_are_used_up(ada, model):
    model.script(Failure(503), Failure(503), Failure(404), "At last.")
    run = ada.run(generate(fallback=["compatible/gone", "anthropic/claude-sonnet-4-5"]))

    assert [request.model for request in model.requests] == ["m", "m", "gone", "claude-sonnet-4-5"]
    assert (run["outputs"], ada.steps(run)[0]["model"]) == ({"text": "At last."}, "anthropic/claude-sonnet-4-5")
    ada.post("/graphs", generate(fallback=["groq/x"]))
    assert "credential set groq" in ada.raw("POST", "/runs", json={"graph": "test"}).text


def test_a_credentials_limits_hold_across_workers_and_a_new_secret(stack, ada, model):
    lock, counts = threading.Lock(), {"open": 0, "most": 0}

    def slow(_):
        with lock:
            counts["open"] += 1
            counts["most"] = max(counts.values())
        threading.Event().wait(0.15)
        with lock:
            counts["open"] -= 1
        return "ok"

    model.script(slow)
    assert ada.cli("credential", "limit", "compatible", "--concurrency", "2").returncode == 0
    ada.put("/credentials/compatible", {"provider": "compatible", "api_key": "sk-new-key", "base_url": model.url})
    with stack.process("worker"):
        runs = [ada.ended(run) for run in [ada.start(generate()) for _ in range(12)]]

    assert ({run["status"] for run in runs}, counts["most"], len(model.requests)) == ({"completed"}, 2, 12)


def test_a_credentials_rate_spaces_its_requests(ada, standin):
    ada.put("/credentials/shop", {"provider": "http", "api_key": "shop-key", "hosts": ["127.0.0.1"]})
    ada.put("/credentials/shop/limits", {"requests_per_minute": 1})
    document = graph(
        "nodes: {get: {block: http.request, credential: shop, with: {url: $url}}}", url=standin.on("/", Reply())
    )
    ada.run(document)
    second = ada.start(document)
    eventually(lambda: ada.steps(second))

    assert (ada.steps(second)[0]["attempts"], len(standin.calls())) == (0, 1)
    ada.act(second, "cancel")


def test_a_retry_leaves_failed_and_rejected_calls_as_the_model_answered_them(ada, model, standin):
    model.script(post(1), post(2), post(3), Failure(400), "Done.")
    first = ada.start(agent(POST % ", approval: true", url=standin.on("/", Reply(422), "ok")))
    for approve in (False, True, True):
        ada.decide(ada.pending(first)[0], approve)
    second = ada.wait(ada.act(ada.ended(first), "retry"))

    assert (second["outputs"], [call.json for call in standin.calls()]) == ({"text": "Done."}, [[2], [3]])
    assert model.requests[4].messages == model.requests[3].messages


def test_a_retry_delivers_a_message_that_was_never_heard_and_only_to_its_agent(ada, model):
    model.script(held := Held(Failure(400)))
    document = agent()
    document["nodes"]["twin"] = document["nodes"]["clerk"]
    first = ada.start(document)
    eventually(lambda: len(model.requests) == 2)
    ada.act(first, "messages", {"text": "Do not refund.", "step": "twin"})
    held.release()
    ada.ended(first)
    model.script("Done.")
    second = ada.ended(ada.act(first, "retry"))

    heard = [
        [e["content"]["text"] for e in transcript(ada, second, s) if e["kind"] == "person"]
        for s in ("clerk:1", "twin:1")
    ]
    assert heard == [[], ["Do not refund."]]


def test_a_fallback_gives_up_the_first_credentials_place(ada, model):
    ada.put("/credentials/compatible/limits", {"concurrency": 1})
    model.script(Failure(404), held := Held("Late."), "Soon.")
    first = ada.start(generate(fallback=["anthropic/claude-sonnet-4-5"]))
    eventually(lambda: len(model.requests) == 2)

    assert ada.run(generate())["outputs"] == {"text": "Soon."}
    held.release()
    ada.ended(first)
