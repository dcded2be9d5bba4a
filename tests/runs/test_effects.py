"""What is sent again, what is not, and what a person can do about it."""

import socket
import time

import pytest

from perdure.errors import PerdureError
from tests.support.stack import eventually, graph
from tests.support.standin import DROP, Held, Reply, StandIn


def request(url, method="POST", node=None, **inputs):
    pay = {"block": "http.request", "with": {"method": method, "url": url, **inputs}, "retry": {"delay": "20ms"}}
    return graph("nodes: {pay: $pay}\noutputs: {body: pay.body}", pay=pay | (node or {}))


def keys(standin):
    return [call.headers.get("idempotency-key") for call in standin.calls()]


def test_an_idempotent_write_is_retried_with_one_key_that_no_other_step_has(ada, standin):
    url = standin.on("/pay", Reply(503), DROP, "paid")
    first, second = ada.run(request(url, idempotent=True)), ada.run(request(url, idempotent=True))

    assert first["outputs"] == second["outputs"] == {"body": "paid"}
    assert keys(standin) == [ada.steps(first)[0]["idempotency_key"]] * 3 + [ada.steps(second)[0]["idempotency_key"]]
    assert len(set(keys(standin))) == 2


@pytest.mark.history("failed-attempts")
def test_a_step_fails_when_its_own_attempts_are_used_up(stack, ada, standin):
    run = ada.run(request(standin.on("/x", Reply(500, b"boom")), "GET", {"retry": {"attempts": 4, "delay": "10ms"}}))

    assert (run["status"], len(standin.calls()), ada.steps(run)[0]["attempts"]) == ("failed", 4, 4)
    assert run["errors"] == [{"code": "http-500", "message": f"GET {standin.url}/x answered 500: boom", "node": "pay"}]
    failed = [e.activity_task_failed_event_attributes.failure.message for e in stack.histories(run)[0].events]
    assert run["errors"][0]["message"] in failed


def test_a_refused_write_fails_at_once(ada, standin):
    run = ada.run(request(standin.on("/pay", Reply(400))))

    assert ([error["code"] for error in run["errors"]], len(standin.calls())) == (["http-400"], 1)


def test_a_write_that_was_throttled_is_sent_again_when_the_server_says(ada, standin):
    run = ada.run(request(standin.on("/pay", Reply(429, headers={"Retry-After": "1"}), "paid")))

    assert run["outputs"] == {"body": "paid"}
    assert [event["data"]["delay"] for event in ada.log(run) if event["type"] == "step.retrying"] == [1]


def test_a_write_that_never_left_is_retried(ada):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = ada.run(request(f"http://127.0.0.1:{closed.getsockname()[1]}/"))

    assert (run["errors"][0]["code"], ada.steps(run)[0]["attempts"]) == ("connection-failed", 3)


@pytest.mark.parametrize(
    "reply",
    [Reply(500), DROP, Held(), Reply(303, headers={"Location": "/gone"})],
    ids=["500", "cut", "time-out", "redirect"],
)
def test_a_write_that_may_have_happened_waits_for_a_person(ada, standin, reply):
    run = ada.run(request(standin.on("/pay", reply), node={"timeout": "500ms"}))

    assert (run["status"], len(standin.calls("/pay"))) == ("waiting", 1)
    assert [(wait["reason"], wait["step"]) for wait in run["waiting_for"]] == [("outcome_unknown", "pay:1")]


@pytest.mark.parametrize(
    ("body", "status", "outputs", "calls"),
    [
        ({"action": "retry"}, "completed", {"body": "paid"}, 2),
        ({"action": "done", "outputs": {"body": "by hand"}}, "completed", {"body": "by hand"}, 1),
        ({"action": "fail"}, "failed", {}, 1),
    ],
)
def test_a_person_resolves_an_unknown_outcome_once(ada, standin, body, status, outputs, calls):
    run = ada.run(request(standin.on("/pay", Reply(502), "paid")))
    assert (
        ada.raw(
            "POST", f"/runs/{run['id']}/steps/pay:1/resolve", json={"action": "done", "outputs": {"status": "x"}}
        ).status_code
        == 422
    )

    ada.act(run, "steps/pay:1/resolve", body)
    run = ada.wait(run)
    ada.act(run, "steps/pay:1/resolve", body)
    with pytest.raises(PerdureError, match=f"ada already chose {body['action']}"):
        ada.act(run, "steps/pay:1/resolve", {"action": "fail" if body["action"] == "done" else "done"})

    assert (run["status"], run["outputs"], len(standin.calls())) == (status, outputs, calls)


@pytest.mark.history("crash-and-unknown-outcome")
def test_a_worker_killed_mid_write_repeats_only_what_is_safe_to_repeat(stack, ada, standin):
    safe = ada.start(request(standin.on("/safe", Held(), "paid"), idempotent=True, node={"retry": {"attempts": 1}}))
    unsafe = ada.start(request(standin.on("/unsafe", Held(), "paid")))
    eventually(lambda: len(standin.calls()) == 2)

    stack.kill("server")

    assert ada.wait(safe)["outputs"] == {"body": "paid"}
    assert [wait["reason"] for wait in ada.wait(unsafe)["waiting_for"]] == ["outcome_unknown"]
    first, second = standin.calls("/safe")
    assert first.headers["idempotency-key"] == second.headers["idempotency-key"]
    assert len(standin.calls("/unsafe")) == 1


def test_a_call_that_outlasts_the_heartbeat_timeout_is_made_once(ada, standin):
    run = ada.run(request(standin.on("/slow", lambda _: time.sleep(13) or "done"), "GET"))

    assert (run["outputs"], len(standin.calls()), ada.steps(run)[0]["attempts"]) == ({"body": "done"}, 1, 1)


def test_a_block_that_never_returns_times_out(ada):
    run = ada.run(graph("nodes: {stuck: {block: acme.hang, timeout: 100ms, retry: {attempts: 2, delay: 10ms}}}"))

    assert ([error["code"] for error in run["errors"]], ada.steps(run)[0]["attempts"]) == (["timeout"], 2)


@pytest.mark.history("polling")
def test_a_block_that_polls_waits_on_timers_and_starts_its_job_once(stack, ada, standin):
    standin.on("/jobs", "job-1")
    standin.on("/result", None, None, "ready")
    run = ada.run(
        graph("nodes: {job: {block: acme.poll, with: {url: $url}}}\noutputs: {it: job.result}", url=standin.url)
    )

    assert (run["outputs"], len(standin.calls("/jobs"))) == ({"it": "ready"}, 1)
    assert [call.query for call in standin.calls("/result")] == [{"job": ["job-1"]}] * 3
    assert sum(event.HasField("timer_fired_event_attributes") for event in stack.histories(run)[0].events) == 2


SAGA = """
    inputs: {trip: {default: T-1}}
    nodes:
      rooms: {block: flow.iterate, with: {items: [a, b]}}
      book:
        block: http.request
        with: {method: POST, url: $book}
        from: {body.room: rooms.item}
        concurrency: 1
        undo:
          block: http.request
          with: {method: POST, url: $unbook}
          from: {body.id: book.body.id, body.room: book.inputs.body.room, body.trip: inputs.trip}
      charge:
        block: http.request
        with: {method: POST, url: $charge}
        from: {body: {source: book.body.id, collect: true}}
        undo: {block: http.request, with: {method: POST, url: $unbook}}
"""


def saga(standin):
    book = standin.on("/book", *({"id": number} for number in range(1, 5)))
    return graph(SAGA, book=book, unbook=standin.on("/unbook", "ok"), charge=standin.on("/charge", Reply(402), "ok"))


def test_a_failure_undoes_the_finished_steps_newest_first(ada, standin):
    run = ada.run(saga(standin))

    assert [error["code"] for error in run["errors"]] == ["http-402"]
    assert [call.json for call in standin.calls("/unbook")] == [
        {"id": 2, "room": "b", "trip": "T-1"},
        {"id": 1, "room": "a", "trip": "T-1"},
    ]


@pytest.mark.history("undo-and-retry")
def test_a_retry_does_again_what_was_undone(ada, standin):
    first = ada.run(saga(standin))
    second = ada.wait(ada.act(first, "retry"))

    assert (second["status"], standin.calls("/charge")[-1].json) == ("completed", [3, 4])
    first_keys, second_keys = (
        {step["idempotency_key"] for step in ada.steps(run, node="book")} for run in (first, second)
    )
    assert not first_keys & second_keys


def test_a_failure_lets_running_steps_finish_and_does_not_hide_an_unknown_outcome(ada, standin):
    held = Held("late")
    run = ada.start(
        graph(
            """
        nodes:
          slow: {block: http.request, with: {url: $slow}}
          unsure: {block: http.request, with: {method: POST, url: $unsure}}
          go: {block: flow.wait, with: {signal: go}}
          bad: {block: flow.fail, after: go}
          never: {block: flow.value, after: slow}
        outputs: {slow: slow.body}
    """,
            slow=standin.on("/slow", held),
            unsure=standin.on("/unsure", Reply(500)),
        )
    )
    ada.waiting(run, "outcome_unknown")
    ada.act(run, "signals/go")
    eventually(lambda: ada.steps(run, status="failed"))
    assert ada.read(run)["finished_at"] is None
    held.release()
    run = ada.ended(run)

    assert (run["status"], run["outputs"], run["skipped"]) == ("failed", {"slow": "late"}, ["never"])
    assert [(warning["code"], warning["node"]) for warning in run["warnings"]] == [("outcome-unknown", "unsure")]


def test_the_server_refuses_a_private_address_that_is_not_allowed(ada, standin):
    other = StandIn("127.0.0.2")
    try:
        run = ada.run(
            request(standin.on("/hop", Reply(302, headers={"Location": other.on("/inside", "secret")})), "GET")
        )
        assert ([error["code"] for error in run["errors"]], other.calls()) == (["address-refused"], [])
    finally:
        other.close()


def test_a_resolution_that_is_resent_allows_one_more_attempt_only(ada, standin):
    run = ada.run(request(standin.on("/pay", Reply(502))))
    for _ in range(2):
        ada.raw(
            "POST", f"/runs/{run['id']}/steps/pay:1/resolve", {"Idempotency-Key": "click"}, json={"action": "retry"}
        )
        assert ada.wait(run)["waiting_for"][0]["reason"] == "outcome_unknown"

    assert len(standin.calls()) == 2


def test_a_call_that_is_stopped_midway_says_that_its_own_undo_did_not_run(ada):
    run = ada.run(
        graph("""
        nodes:
          book: {block: flow.call, with: {graph: slow}, undo: {block: flow.value}}
          nap: {block: flow.sleep, with: {duration: 50ms}}
          bad: {block: flow.fail, after: nap}
        graphs: {slow: {nodes: {wait: {block: flow.wait, with: {signal: never}}}}}
    """)
    )

    assert [(warning["code"], warning["node"]) for warning in run["warnings"]] == [("not-undone", "book")]
