"""Fan-outs, large values and long histories. `./dev bench scale` runs the same shapes at full size."""

import random
import threading
import time

import pytest

from tests.support.stack import eventually, graph
from tests.support.standin import Held, Reply


def assert_within_temporals_limits(histories):
    for history in histories:
        assert len(history.events) < 10_000
        assert sum(event.ByteSize() for event in history.events) < 10_000_000


class Counting:
    def __init__(self, reply):
        self.reply, self.now, self.most, self._lock = reply, 0, 0, threading.Lock()

    def __call__(self, call):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        try:
            return self.reply(call)
        finally:
            with self._lock:
                self.now -= 1


def test_every_item_of_a_fan_out_is_accounted_for_in_order_and_only_failures_are_retried(stack, ada, standin):
    rng, broken = random.Random(11), {7, 203, 499}
    delays = [rng.random() / 20 for _ in range(500)]
    service = Counting(lambda call: time.sleep(delays[call.json]) or (Reply(400) if call.json in broken else call.json))
    run = ada.run(
        graph(
            """
        nodes: {all: {block: flow.each, with: {items: $items, graph: one, concurrency: 20, on_item_error: skip}}}
        outputs: {results: all.results, failures: all.failures}
        graphs:
          one:
            inputs: {item: integer}
            nodes:
              rest: {block: math.calculate, with: {op: modulo, b: 10}, from: {a: inputs.item}}
              keep: {block: flow.if, with: {op: "!=", right: 0}, from: {left: rest.result, value: inputs.item}}
              send: {block: http.request, with: {method: POST, url: $url}, from: {body: keep.then}}
            outputs: {sent: send.body}
    """,
            items=list(range(500)),
            url=standin.on("/send", service),
        )
    )

    assert run["outputs"]["results"] == [{"sent": n} if n % 10 else {} for n in range(500) if n not in broken]
    assert [(f["index"], f["error"]["code"]) for f in run["outputs"]["failures"]] == [
        (n, "http-400") for n in sorted(broken)
    ]
    assert ada.steps(run, node="all")[0]["progress"] == {"total": 500, "done": 497, "failed": 3}
    done = [event["data"]["done"] for event in ada.events(run["id"]) if event and event["type"] == "step.progress"]
    assert (len(done) > 5, done == sorted(done), 1 < service.most <= 20) == (True, True, True)

    broken.clear()
    assert ada.wait(ada.act(run, "retry"))["outputs"]["failures"] == []
    assert sorted(call.json for call in standin.calls()[450:]) == [7, 203, 499]


def test_one_failed_item_stops_the_others_unless_told_to_skip(ada, standin):
    run = ada.run(
        graph("""
        nodes: {all: {block: flow.each, with: {items: [1, 0, 2, 3], graph: one, concurrency: 1}}}
        graphs: {one: {inputs: {item: number}, nodes: {d: {block: math.calculate, with: {op: divide, a: 1}, from: {b: inputs.item}}}}}
    """)
    )

    message = "Divide by zero has no result. (in one, item 1, node d)"
    assert (run["errors"], len(ada.steps(run, node="d"))) == (
        [{"code": "division-by-zero", "message": message, "node": "all"}],
        2,
    )


def test_stored_graphs_call_stored_graphs_at_the_version_named(ada):
    double = """
        inputs: {x: number}
        nodes: {sub: {block: flow.call, with: {graph: times}, from: {inputs.x: inputs.x}}}
        outputs: {y: sub.outputs.y}
        graphs:
          times:
            inputs: {x: number}
            nodes: {m: {block: math.calculate, with: {op: multiply, b: $by}, from: {a: inputs.x}}}
            outputs: {y: m.result}
    """
    for by in (2, 10):
        ada.post("/graphs", graph(double, by=by) | {"name": "scale"})
    caller = """
        nodes:
          a: {block: flow.call, with: {graph: scale@1, inputs: {x: 3}}}
          b: {block: flow.call, with: {graph: $second}, from: {inputs.x: a.outputs.y}}
        outputs: {y: b.outputs.y}
    """

    assert ada.run(graph(caller, second="scale@2"))["outputs"] == {"y": 60}
    assert (
        ada.raw("POST", "/graphs", json=graph(caller, second="scale@3")).json()["problems"][0]["code"]
        == "unknown-graph"
    )


@pytest.mark.history("large-value")
def test_a_large_value_crosses_every_kind_of_step_by_reference_and_is_stored_few_times(stack, ada, standin):
    text = random.Random(1).randbytes(2_500_000).hex()
    run = ada.start(
        graph(
            """
        nodes:
          get: {block: http.request, with: {url: $get}}
          nap: {block: flow.sleep, with: {duration: 1ms}, from: {value: get.body}}
          ask: {block: human.approve, from: {data: nap.value}}
          sub: {block: flow.call, with: {graph: same}, from: {inputs.it: ask.approved}}
          put: {block: http.request, with: {method: POST, url: $put}, from: {body: sub.outputs.it.text}}
        outputs: {text: ask.approved.text, id: sub.outputs.it.id}
        graphs: {same: {inputs: {it: any}, nodes: {}, outputs: {it: inputs.it}}}
    """,
            get=standin.on("/get", {"id": 7, "text": text}),
            put=standin.on("/put", "ok"),
        )
    )
    ada.decide(ada.pending(run)[0])
    run = ada.wait(run)

    assert run["outputs"] == {"text": text, "id": 7}
    assert standin.calls("/put")[0].body.decode() == text
    assert sum(event.ByteSize() for event in stack.histories(run)[0].events) < 100_000
    assert stack.sql("SELECT sum(length(content)) FROM chunks WHERE run_id = $1", run["id"])[0][0] < 6 * len(text)
    assert ada.steps(run, node="get")[0]["omitted"] == ["outputs.body"]
    assert ada.get(f"/runs/{run['id']}/steps/get:1")["outputs"]["body"]["text"] == text


def test_a_value_past_the_limit_fails_its_step_once_naming_node_and_size(ada):
    run = ada.run(graph("""nodes: {huge: {block: text.template, with: {template: "{{ 'x' * 101000000 }}"}}}"""))

    message = '"huge" cannot go on. A value of 101 MB is past the limit of 100 MB.'
    assert (run["errors"], ada.steps(run)[0]["attempts"]) == (
        [{"code": "too-large", "message": message, "node": "huge"}],
        1,
    )


def test_a_long_stream_and_a_long_loop_keep_their_order_in_a_small_history(stack, ada):
    rows = [{"n": n, "pad": "x" * 300} for n in range(4000)]
    run = ada.run(
        graph("""
        inputs: {rows: list}
        settings: {max_steps: 20000}
        nodes:
          walk: {block: flow.iterate, from: {items: inputs.rows}}
          same: {block: flow.value, from: {value: walk.item}}
          seed: {block: flow.value, with: {value: 0}}
          next: {block: math.calculate, with: {op: add, b: 1}, from: {a: [seed.value, more.then]}}
          more: {block: flow.if, with: {op: "<", right: 4000}, from: {left: next.result}}
        outputs: {rows: {source: same.value, collect: true}, counted: {source: next.result, collect: true}}
    """),
        {"rows": rows},
    )

    assert run["outputs"] == {"rows": rows, "counted": list(range(1, 4001))}
    assert sum(event.ByteSize() for event in stack.histories(run)[0].events) < 200_000


@pytest.mark.history("rollover")
def test_a_run_rolls_its_history_over_and_keeps_its_values_waits_and_commands(stack, ada, standin):
    pad = "x" * 25_000
    run = ada.start(
        graph(
            """
        nodes:
          walk: {block: flow.iterate, with: {items: $items}}
          get: {block: http.request, with: {url: $url}, from: {query.n: walk.item}}
          all: {block: flow.value, from: {value: {source: get.body, collect: true}}}
          tick: {block: flow.wait, with: {signal: tick}, after: [walk.item, all]}
          ask: {block: human.approve, with: {data: yes}}
          nap: {block: flow.sleep, with: {duration: 3s, value: woke}}
        outputs: {all: all.value, ticks: {source: tick.payload, collect: true}, ask: ask.approved, nap: nap.value}
    """,
            items=list(range(600)),
            url=standin.on("/get", lambda call: call.query["n"][0] + pad),
        )
    )
    [approval] = ada.pending(run)
    for number in range(600):  # These arrive before, during and after the rollovers.
        ada.act(run, "signals/tick", number)
    eventually(lambda: len(standin.calls()) == 600)
    ada.decide(approval)
    run = ada.ended(run)

    assert run["outputs"] == {
        "all": [f"{n}{pad}" for n in range(600)],
        "ticks": list(range(600)),
        "ask": "yes",
        "nap": "woke",
    }
    assert len(histories := stack.histories(run)) >= 3
    assert_within_temporals_limits(histories)


def test_more_open_waits_than_fit_are_taken_in_turn(stack, ada):
    run = ada.run(
        graph(
            """
        nodes:
          walk: {block: flow.iterate, with: {items: $items}}
          nap: {block: flow.sleep, with: {duration: 1s}, from: {value: walk.item}}
        outputs: {all: {source: nap.value, collect: true}}
    """,
            items=list(range(2500)),
        )
    )

    assert run["outputs"] == {"all": list(range(2500))}
    assert_within_temporals_limits(stack.histories(run))


def test_the_state_of_a_very_wide_run_stays_small_enough_to_carry_over(stack, ada):
    rng = random.Random(3)
    rows = [{f"f{n}": rng.randbytes(50).hex() for n in range(60)} for _ in range(1000)]
    wires = {f"value.f{n}": f"inputs.item.f{n}" for n in range(60)}
    run = ada.run(
        graph(
            """
        inputs: {rows: list}
        nodes: {all: {block: flow.each, with: {graph: one, concurrency: 1000}, from: {items: inputs.rows}}}
        outputs: {rows: all.results}
        graphs: {one: {inputs: {item: object}, nodes: {nap: {block: flow.sleep, with: {duration: 500ms}, from: $wires}}, outputs: {row: nap.value}}}
    """,
            wires=wires,
        ),
        {"rows": rows},
    )

    assert [result["row"] for result in run["outputs"]["rows"]] == rows
    histories = stack.histories(run)
    assert max(event.ByteSize() for history in histories for event in history.events) < 500_000
    assert_within_temporals_limits(histories)


@pytest.mark.history("signal-flood")
def test_signals_that_fill_the_history_during_a_slow_write_neither_end_the_run_nor_repeat_the_write(
    stack, ada, standin
):
    held = Held("paid")
    run = ada.start(
        graph(
            "nodes: {pay: {block: http.request, with: {method: POST, url: $url}}}\noutputs: {it: pay.body}",
            url=standin.on("/pay", held),
        )
    )
    eventually(standin.calls)

    async def flood(client):
        handle = client.get_workflow_handle(run["id"])
        first = (await handle.describe()).run_id
        for _ in range(60):  # Far larger than those that the API sends, so that few are needed.
            await handle.signal("command", "x" * 200_000)
            if (await handle.describe()).run_id != first:
                break

    stack.temporal(flood)
    held.release()

    assert (ada.ended(run)["outputs"], len(standin.calls()), len(stack.histories(run))) == ({"it": "paid"}, 1, 2)


def test_saving_warns_that_a_called_graphs_budget_does_not_apply(ada):
    ada.post("/graphs", graph("name: capped\nsettings: {budget: 1}\nnodes: {}"))
    saved = ada.post("/graphs", graph("nodes: {call: {block: flow.call, with: {graph: capped@1}}}"))

    assert [warning["code"] for warning in saved["warnings"]] == ["callee-setting"]
