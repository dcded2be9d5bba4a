"""Signals, pausing, cancelling, deadlines, and runs that are not moving."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import hvac
import pytest

from perdure.errors import PerdureError
from tests.support.stack import User, eventually, graph
from tests.support.standin import Held, Reply, completion

WAITS = """
    nodes:
      gate: {block: flow.wait, with: {signal: open}}
      walk: {block: flow.iterate, with: {items: [1, 2]}, after: gate}
      next: {block: flow.wait, with: {signal: news}, after: walk.item}
    outputs: {news: {source: next.payload, collect: true}}
"""


@pytest.mark.history("signals")
def test_signals_that_come_early_are_kept_in_order_and_a_repeat_counts_once(ada):
    run = ada.start(graph(WAITS))
    assert ada.waiting(run, "signal")["node"] == "gate"
    for _ in range(2):
        ada.raw("POST", f"/runs/{run['id']}/signals/news", json={"n": 1}, headers={"Idempotency-Key": "once"})
    ada.act(run, "signals/news", "x" * 100_000)
    ada.act(run, "signals/open")

    assert ada.wait(run)["outputs"] == {"news": [{"n": 1}, "x" * 100_000]}
    with pytest.raises(PerdureError, match="has ended"):
        ada.act(run, "signals/open")


def test_a_wait_for_a_signal_can_expire(ada):
    run = ada.run(
        graph("nodes: {w: {block: flow.wait, with: {signal: x, timeout: 50ms}}}\noutputs: {e: w.expired, p: w.payload}")
    )

    assert run["outputs"] == {"e": True}


def test_a_sleeping_run_says_what_it_waits_for_and_until_when(ada):
    run = ada.start(graph("nodes: {nap: {block: flow.sleep, with: {duration: 7d}}}"))
    wait = ada.waiting(run, "timer")

    assert (wait["node"], wait["since"] < wait["until"]) == ("nap", True)
    assert [found["id"] for found in ada.items("/runs", status="waiting")] == [run["id"]]


@pytest.mark.history("pause")
def test_a_paused_run_finishes_its_running_step_and_starts_no_other(ada, standin):
    held = Held("one")
    run = ada.start(
        graph(
            """
        nodes:
          one: {block: http.request, with: {url: $one}}
          two: {block: http.request, with: {url: $two}, after: one}
    """,
            one=standin.on("/one", held),
            two=standin.on("/two", "two"),
        )
    )
    eventually(standin.calls)
    assert ada.act(run, "pause")["status"] == "paused"
    held.release()
    eventually(lambda: ada.stack.sql("SELECT parked FROM runs WHERE id = $1", run["id"])[0][0])

    assert ([step["node"] for step in ada.steps(run, status="completed")], standin.calls("/two")) == (["one"], [])
    ada.act(run, "resume")
    assert ada.wait(run)["status"] == "completed"


@pytest.mark.history("deadline")
def test_a_run_past_its_deadline_fails_and_undoes(ada, standin):
    run = ada.start(
        graph(
            """
        settings: {timeout: 1s}
        nodes:
          made: {block: flow.value, undo: {block: http.request, with: {method: DELETE, url: $url}}}
          ask: {block: human.approve, after: made}
    """,
            url=standin.on("/thing", "gone"),
        )
    )

    assert [error["code"] for error in ada.ended(run)["errors"]] == ["run-timeout"]
    assert (len(standin.calls()), ada.approvals(run)) == (1, [])


@pytest.mark.history("deadline-in-flight")
def test_a_deadline_stops_reads_and_retries_but_sees_a_write_through_and_undoes_it(ada, standin):
    write = Held("made")
    run = ada.start(
        graph(
            """
        settings: {timeout: 5s}
        nodes:
          read: {block: http.request, with: {url: $read}}
          again: {block: http.request, with: {url: $again}, retry: {delay: 1h}}
          write: {block: http.request, with: {method: POST, url: $write}, undo: {block: http.request, with: {url: $undo}}}
    """,
            read=standin.on("/read", Held()),
            again=standin.on("/again", Reply(503)),
            write=standin.on("/write", write),
            undo=standin.on("/undo", 1),
        )
    )
    eventually(lambda: len(ada.steps(run, status="cancelled")) == 2)
    write.release()
    run = ada.ended(run)

    assert ([error["code"] for error in run["errors"]], run["warnings"]) == (["run-timeout"], [])
    assert sorted(call.path for call in standin.calls()) == ["/again", "/read", "/undo", "/write"]


def test_the_first_request_after_a_restart_of_the_database_works(stack, ada):
    ada.get("/credits")
    stack.kill("postgres")

    assert ada.raw("GET", "/credits").status_code == 200


@pytest.mark.history("cancel")
def test_a_cancel_reaches_sub_graphs_open_requests_holds_and_approvals(stack, ada, standin):
    ada.with_model(standin, *[completion("quick")] * 50, Held())
    run = ada.start(
        graph(
            """
        nodes:
          all: {block: flow.each, with: {items: $items, graph: item, concurrency: 5}}
          ask: {block: human.approve}
          nap: {block: flow.sleep, with: {duration: 1d}}
        graphs:
          item: {nodes: {agent: {block: flow.call, with: {graph: agent}}}}
          agent: {nodes: {think: {block: ai.generate, with: {model: openai/gpt-5-mini, prompt: Go, max_tokens: 50}}}}
    """,
            items=list(range(500)),
        )
    )
    eventually(lambda: len(standin.calls()) == 55)

    assert ada.act(run, "cancel")["status"] == "cancelled"
    run = ada.ended(run)

    eventually(lambda: all(call.hung_up() for call in standin.calls()[50:]))
    assert (run["status"], len(standin.calls()), run["cost"], ada.get("/credits")["held"]) == ("cancelled", 55, 150, 0)
    assert [approval["status"] for approval in ada.approvals(run, None)] == ["withdrawn"]
    assert {step["status"] for step in ada.steps(run)} == {"completed", "cancelled"}
    assert stack.histories(run)[-1].events[-1].HasField("workflow_execution_canceled_event_attributes")
    assert ada.act(run, "cancel")["status"] == "cancelled"


def test_a_write_that_a_cancel_cuts_off_is_marked_unknown(ada, standin):
    run = ada.start(
        graph("nodes: {pay: {block: http.request, with: {method: POST, url: $url}}}", url=standin.on("/pay", Held()))
    )
    eventually(standin.calls)
    ada.act(run, "cancel")

    assert [warning["code"] for warning in ada.ended(run)["warnings"]] == ["outcome-unknown"]
    assert [wait["reason"] for wait in ada.wait(ada.act(run, "retry"))["waiting_for"]] == ["outcome_unknown"]
    assert len(standin.calls()) == 1


@pytest.mark.history("checkpoints")
def test_an_endless_pure_loop_can_be_cancelled_and_lets_others_run(ada):
    run = ada.start(
        graph("""
        settings: {max_steps: 100000000}
        nodes:
          seed: {block: flow.value, with: {value: 0}}
          loop: {block: flow.value, from: {value: [seed.value, loop.value]}}
    """)
    )
    try:
        assert ada.run(graph("nodes: {other: {block: flow.value}}"))["status"] == "completed"
        eventually(lambda: ada.stack.sql("SELECT bursts > 12 FROM runs WHERE id = $1", run["id"])[0][0])
    finally:
        ada.act(run, "cancel")
    assert ada.ended(run)["status"] == "cancelled"


@contextmanager
def no_worker(stack, ada):
    """The same user, of an API process that runs no steps, while the only worker is dead."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "perdure", "server", "--no-worker", "--port", str(port)]
    with subprocess.Popen(command, env=stack.env, stderr=subprocess.DEVNULL) as api:
        try:
            (user := User(stack, ada.workspace, ada.key, f"http://127.0.0.1:{port}")).get("/credits")
            with stack.frozen("supervisor"):
                stack.kill("server", wait=False)
                yield user
        finally:
            api.terminate()
    stack.up()


def test_with_no_worker_a_run_says_so_and_what_is_accepted_happens_later(stack, ada):
    asked = ada.run(graph("nodes: {ask: {block: human.approve, with: {data: 1}}}\noutputs: {it: ask.approved}"))
    with no_worker(stack, ada) as user:
        user.decide(user.pending(asked)[0])
        queued, cancelled, forced = (user.start(graph("nodes: {a: {block: flow.value}}")) for _ in range(3))
        for run in (asked, queued):
            assert "No worker" in user.waiting(run, "worker")["detail"]
        assert user.act(cancelled, "cancel")["status"] == "cancelled"
        assert user.act(forced, "cancel", {"force": True})["finished_at"]

    assert ada.ended(asked)["outputs"] == {"it": 1}
    assert [ada.ended(run)["status"] for run in (queued, cancelled, forced)] == ["completed", "cancelled", "cancelled"]
    assert stack.histories(forced)[0].events[-1].HasField("workflow_execution_terminated_event_attributes")


def test_what_was_accepted_while_temporal_was_down_survives_a_crash_of_the_api(stack, ada):
    asked = ada.run(graph("nodes: {ask: {block: human.approve}}"))
    with stack.frozen("supervisor"):
        stack.kill("temporal", wait=False)
        ada.decide(ada.pending(asked)[0])
        queued = ada.start(graph("nodes: {a: {block: flow.value}}"))
        assert ada.waiting(queued, "worker")["detail"] == "Temporal cannot be reached."
        stack.kill("server", wait=False)
    stack.up()

    assert [ada.ended(run)["status"] for run in (asked, queued)] == ["completed", "completed"]
    eventually(lambda: not stack.sql("SELECT 1 FROM outbox"))


def test_a_sealed_vault_makes_steps_wait_without_using_their_attempts(stack, ada, standin):
    ada.put("/credentials/shop", {"provider": "http", "api_key": "shop-key", "hosts": ["127.0.0.1"]})
    root = json.loads((stack.installation.home / "keys/vault.json").read_text())["root_token"]
    with stack.frozen("supervisor"):
        hvac.Client(stack.status.vault_url, root).sys.seal()
        run = ada.start(
            graph(
                """
            nodes: {pay: {block: http.request, credential: shop, with: {method: POST, url: $url}, retry: {attempts: 1}}}
        """,
                url=standin.on("/pay", "ok"),
            )
        )
        assert ada.waiting(run, "worker")["detail"] == "Vault is sealed."

    assert (ada.ended(run)["status"], ada.steps(run)[0]["attempts"]) == ("completed", 1)


def test_a_workflow_that_keeps_failing_says_so_and_can_be_stopped(stack, ada):
    run = ada.run(graph("nodes: {ask: {block: human.approve}}"))

    async def replace_with_a_broken_one(client):
        await client.get_workflow_handle(run["id"]).terminate()
        await client.start_workflow("perdure.run", {"not": "a start"}, id=run["id"], task_queue="perdure")

    stack.temporal(replace_with_a_broken_one)

    assert "keeps failing" in ada.waiting(run, "worker")["detail"]
    assert ada.act(run, "cancel", {"force": True})["status"] == "cancelled"


@pytest.mark.parametrize(("action", "status"), [("terminate", "failed"), ("cancel", "cancelled")])
def test_the_record_follows_what_an_operator_does_in_temporal(stack, ada, action, status):
    run = ada.run(graph("nodes: {ask: {block: human.approve}}"))
    stack.temporal(lambda client: getattr(client.get_workflow_handle(run["id"]), action)())

    assert (ada.ended(run)["status"], ada.approvals(run)) == (status, [])


@pytest.mark.history("burst-fallback")
def test_pure_steps_wait_out_an_outage_of_the_database(stack, ada):
    run = ada.start(graph("nodes: {w: {block: flow.wait, with: {signal: go}}}\noutputs: {it: w.payload}"))
    ada.waiting(run, "signal")

    async def retrying(client):
        return (await client.get_workflow_handle(run["id"]).describe()).raw_description.pending_activities

    with stack.frozen("supervisor"):
        stack.kill("postgres", wait=False)
        stack.signal(run, "command", {"seq": 1, "kind": "signal", "name": "go", "payload": {"value": 1}})
        eventually(lambda: stack.temporal(retrying))

    assert ada.ended(run)["outputs"] == {"it": 1}


def test_a_pause_does_not_stop_the_deadline(ada):
    run = ada.start(graph("settings: {timeout: 4s}\nnodes: {ask: {block: human.approve}}"))
    ada.act(run, "pause")

    assert ([error["code"] for error in ada.ended(run)["errors"]], ada.approvals(run)) == (["run-timeout"], [])


def test_a_cancel_still_cuts_off_a_write_that_has_outlasted_the_deadline(ada, standin):
    run = ada.start(
        graph(
            """
        settings: {timeout: 3s}
        nodes: {pay: {block: http.request, with: {method: POST, url: $url}}, read: {block: http.request, with: {url: $url}}}
    """,
            url=standin.on("/pay", Held()),
        )
    )
    eventually(lambda: ada.steps(run, status="cancelled"))
    ada.act(run, "cancel")

    assert [warning["code"] for warning in ada.ended(run)["warnings"]] == ["outcome-unknown"]
