import time

import pytest

from perdure.errors import PerdureError
from tests.support.stack import eventually, graph
from tests.support.standin import Reply, completion

CHAIN = """
    inputs: {topic: {default: tides}}
    nodes:
      write:
        block: ai.generate
        with: {model: openai/gpt-5-mini, prompt: "On {{ topic }}"}
        from: {values.topic: inputs.topic}
      one: {block: http.request, with: {method: POST, url: $one}, from: {body: write.text}}
      two: {block: http.request, with: {method: POST, url: $two, idempotent: true}, after: one, retry: {attempts: 1}}
    outputs: {two: two.body}
"""


def failing_chain(ada, standin, *second):
    ada.with_model(standin, completion("text"))
    return graph(CHAIN, one=standin.on("/one", "ok"), two=standin.on("/two", *second))


def counts(standin):
    return [len(standin.calls(path)) for path in ("/v1/chat/completions", "/one", "/two")]


def test_a_retry_sent_twice_runs_only_the_failed_step_once(ada, standin):
    first = ada.run(failing_chain(ada, standin, Reply(400), "fixed"))
    second, again = ada.act(first, "retry"), ada.act(first, "retry")
    second = ada.wait(second)

    assert (again["id"], second["retry_of"], ada.read(first)["retried_by"]) == (second["id"], first["id"], second["id"])
    assert (second["outputs"], counts(standin)) == ({"two": "fixed"}, [1, 1, 2])
    assert (first["cost"], second["cost"], ada.get("/credits")["spent"]) == (3, 0, 3)
    assert [step["reused_from"] for step in ada.steps(second)] == [first["id"], first["id"], None]
    with pytest.raises(PerdureError, match=f"already retried, with other changes, as {second['id']}"):
        ada.act(first, "retry", {"from": "write"})


@pytest.mark.parametrize(("failure", "distinct_keys"), [(400, 2), (503, 1)])
def test_a_step_keeps_its_key_unless_it_was_definitely_refused(ada, standin, failure, distinct_keys):
    ada.wait(ada.act(ada.run(failing_chain(ada, standin, Reply(failure), "fixed")), "retry"))

    assert len({call.headers["idempotency-key"] for call in standin.calls("/two")}) == distinct_keys


def test_a_retry_of_a_retry_still_reuses_the_first_run(ada, standin):
    run = ada.run(failing_chain(ada, standin, Reply(400), Reply(400), "fixed"))
    for _ in range(2):
        run = ada.wait(ada.act(run, "retry"))

    assert (run["status"], counts(standin)) == ("completed", [1, 1, 3])


def test_a_changed_input_redoes_only_the_steps_whose_inputs_change(ada, standin):
    first = ada.run(failing_chain(ada, standin, Reply(400), "fixed"))
    second = ada.wait(ada.act(first, "retry", {"inputs": {"topic": "waves"}}))

    assert (second["inputs"], counts(standin)) == ({"topic": "waves"}, [2, 1, 2])


def test_a_chosen_step_runs_with_a_changed_value_which_later_retries_keep(ada, standin):
    run = ada.run(failing_chain(ada, standin, Reply(400), Reply(400), "fixed"))
    run = ada.wait(ada.act(run, "retry", {"from": "one", "with": {"body": "{{ by hand }}"}}))
    run = ada.wait(ada.act(run, "retry"))

    assert (run["status"], [call.body for call in standin.calls("/one")]) == ("completed", [b"text", b"{{ by hand }}"])


def test_a_retry_can_move_to_a_newer_version(ada, standin):
    document = failing_chain(ada, standin, Reply(404))
    first = ada.run(document)
    document["nodes"]["two"]["with"]["url"] = standin.on("/new", "moved")
    version = ada.post("/graphs", document)["version"]
    second = ada.wait(ada.act(first, "retry", {"version": version}))

    assert (second["version"], second["outputs"], counts(standin)) == (2, {"two": "moved"}, [1, 1, 1])


def test_an_approval_is_reused_for_the_same_data_and_never_for_other_data(ada, standin):
    ada.with_model(standin, completion({"amount": 50}), completion({"amount": 500}))
    run = ada.run(
        graph(
            """
        nodes:
          triage: {block: ai.extract, with: {model: openai/gpt-5-mini, prompt: Go, fields: {amount: number}}}
          ask: {block: human.approve, with: {editable: true}, from: {data: triage.data}}
          pay: {block: http.request, with: {method: POST, url: $url}, from: {body: ask.approved}}
    """,
            url=standin.on("/pay", Reply(400), "ok"),
        )
    )
    ada.decide(ada.pending(run)[0], data={"amount": 40})
    run = ada.wait(ada.act(ada.wait(run), "retry"))
    assert run["status"] == "completed"

    run = ada.wait(ada.act(run, "retry", {"from": "triage"}))

    assert [approval["data"] for approval in ada.approvals(run)] == [{"amount": 500}]
    assert [call.json for call in standin.calls("/pay")] == [{"amount": 40}] * 2


def test_finished_waits_and_guards_are_not_waited_for_again(ada, standin):
    run = ada.start(
        graph(
            """
        nodes:
          news: {block: flow.wait, with: {signal: news}}
          pay: {block: http.request, with: {method: POST, url: $url}, from: {body: news.payload}, approval: true}
    """,
            url=standin.on("/pay", Reply(400), "ok"),
        )
    )
    ada.act(run, "signals/news", {"n": 1})
    ada.decide(ada.pending(run)[0])
    run = ada.wait(ada.act(ada.wait(run), "retry"))

    assert (run["status"], [call.json for call in standin.calls()]) == ("completed", [{"n": 1}] * 2)


def test_steps_with_equal_inputs_are_each_reused_once(ada, standin):
    run = ada.run(
        graph(
            """
        inputs: {items: list}
        nodes:
          walk: {block: flow.iterate, from: {items: inputs.items}}
          send: {block: http.request, with: {method: POST, url: $url}, from: {body: walk.item}}
    """,
            url=standin.on("/send", "ok"),
        ),
        {"items": ["a", "a", "b"]},
    )
    ada.wait(ada.act(run, "retry", {"inputs": {"items": ["b", "a", "a", "a"]}}))

    assert sorted(call.body for call in standin.calls()) == [b"a", b"a", b"a", b"b"]


def test_steps_inside_a_call_that_was_undone_run_again(ada, standin):
    run = ada.run(
        graph(
            """
        nodes:
          book: {block: flow.call, with: {graph: book}, undo: {block: flow.call, with: {graph: unbook}}}
          charge: {block: http.request, with: {method: POST, url: $charge}, after: book}
        graphs:
          book: {nodes: {send: {block: http.request, with: {method: POST, url: $book}}}}
          unbook: {nodes: {send: {block: http.request, with: {method: POST, url: $unbook}}}}
    """,
            book=standin.on("/book", 1),
            unbook=standin.on("/unbook", 1),
            charge=standin.on("/charge", Reply(402)),
        )
    )
    ada.wait(ada.act(run, "retry"))

    assert [call.path for call in standin.calls()] == ["/book", "/charge", "/unbook"] * 2


def test_a_bad_retry_is_refused_and_starts_nothing(ada, standin):
    waiting = ada.run(graph("nodes: {ask: {block: human.approve}}"))
    failed = ada.run(failing_chain(ada, standin, Reply(400)))
    refusals = [(waiting, {}), (failed, {"from": "nope"}), (failed, {"with": {"a": 1}}), (failed, {"version": 9})]
    refusals += [(failed, {"from": "one", "with": {"bodi": 1}}), (failed, {"inputs": {"topik": 1}})]

    codes = [ada.raw("POST", f"/runs/{run['id']}/retry", json=body).status_code for run, body in refusals]
    assert (codes, len(list(ada.items("/runs")))) == ([409, 422, 422, 404, 422, 422], 2)


MERGE = """
    nodes:
      a: {block: http.request, with: {url: $a}}
      b: {block: http.request, with: {url: $b}}
      calls: {block: flow.call, with: {graph: send}, from: {inputs.x: [a.body, b.body]}}
      text: {block: text.template, with: {template: "{{ all | join }}"}, from: {values.all: {source: [a.body, b.body], collect: true}}}
      joined: {block: http.request, with: {method: POST, url: $send}, from: {body: text.text}}
      inner: {block: flow.call, with: {graph: both}, after: joined}
      listed: {block: http.request, with: {method: POST, url: $send}, from: {body: inner.outputs.all}}
      last: {block: http.request, with: {method: POST, url: $last}, after: [listed, {source: calls, collect: true}]}
    graphs:
      send: {inputs: {x: any}, nodes: {send: {block: http.request, with: {method: POST, url: $send}, from: {body: inputs.x}}}}
      both:
        nodes: {a: {block: http.request, with: {url: $a}}, b: {block: http.request, with: {url: $b}}}
        outputs: {all: {source: [a.body, b.body], collect: true}}
"""


def test_a_merge_that_comes_in_another_order_repeats_no_effect(ada, standin):
    urls = {
        "a": standin.on("/a", lambda _: time.sleep(0.5) or "A"),
        "b": standin.on("/b", "B"),
        "send": standin.on("/send", 1),
    }
    run = ada.run(graph(MERGE, **urls, last=standin.on("/last", Reply(400), Reply(400), "ok")))
    for _ in range(2):
        run = ada.wait(ada.act(run, "retry"))

    assert (run["status"], sorted(call.body for call in standin.calls("/send"))) == (
        "completed",
        [b"A", b"B", b"BA", b'["B", "A"]'],
    )


def test_a_write_that_was_accepted_keeps_its_key_although_its_step_failed(ada, standin):
    ada.wait(ada.act(ada.run(failing_chain(ada, standin, Reply(303, headers={"Location": "/gone"}))), "retry"))

    first, second = (call.headers["idempotency-key"] for call in standin.calls("/two"))
    assert first == second


def test_a_job_that_was_started_and_polled_is_not_started_again_unasked(ada, standin):
    standin.on("/jobs", "job-1")
    standin.on("/result", None)
    run = ada.start(graph("nodes: {job: {block: acme.poll, with: {url: $url}}}", url=standin.url))
    eventually(lambda: len(standin.calls("/result")) > 1)
    ada.act(run, "cancel")

    assert ada.wait(ada.act(ada.ended(run), "retry"))["waiting_for"][0]["reason"] == "outcome_unknown"
    assert len(standin.calls("/jobs")) == 1


def test_an_approval_is_not_reused_under_stricter_terms(ada, standin):
    text = """
        settings: {wait_for_review: $review}
        nodes:
          ask: {block: human.approve}
          pay: {block: http.request, with: {method: POST, url: $url}, approval: {required: $required}, after: ask}
    """
    run = ada.run(graph(text, review=False, required=1, url=standin.on("/pay", Reply(400))))
    ada.decide(ada.pending(run)[0])
    ada.post("/graphs", graph(text, review=True, required=2, url=f"{standin.url}/pay"))
    run = ada.act(ada.wait(run), "retry", {"version": 2})

    assert ada.decide(ada.pending(run)[0])["node"] == "ask"
    assert ([approval["required"] for approval in ada.pending(run)], len(standin.calls())) == ([2], 1)


@pytest.mark.parametrize(("action", "bookings"), [("done", 2), ("fail", 1)])
def test_a_retry_first_needs_to_know_whether_an_undo_happened(ada, standin, action, bookings):
    run = ada.run(
        graph(
            """
        nodes:
          book: {block: http.request, with: {method: POST, url: $book}, undo: {block: http.request, with: {method: POST, url: $undo}}}
          pay: {block: http.request, with: {method: POST, url: $pay}, after: book}
    """,
            book=standin.on("/book", 1),
            undo=standin.on("/undo", Reply(504)),
            pay=standin.on("/pay", Reply(402), 1),
        )
    )
    ada.act(run, "cancel")
    with pytest.raises(PerdureError, match="whether book:1:undo took effect"):
        ada.act(ada.ended(run), "retry")
    ada.act(run, "steps/book:1:undo/resolve", {"action": action})

    assert (ada.wait(ada.act(run, "retry"))["status"], len(standin.calls("/book"))) == ("completed", bookings)


def test_items_that_move_or_change_between_retries_are_paid_once(ada, standin):
    run = ada.run(
        graph(
            """
        inputs: {rows: list}
        nodes: {all: {block: flow.each, with: {graph: one, on_item_error: skip}, from: {items: inputs.rows}}}
        graphs:
          one:
            inputs: {item: object}
            nodes: {pay: {block: http.request, with: {method: POST, url: $url}, from: {body: inputs.item.n}}}
    """,
            url=standin.on("/pay", "ok"),
        ),
        {"rows": [{"n": 10}, {}, {"n": 20}, {"n": 30}]},
    )
    assert [warning["message"][:19] for warning in run["warnings"]] == ["1 of 4 items failed"]
    for rows in ([{"n": 10}, {"n": 20}, {"n": 30}], [{"n": 30}, {"n": 20, "note": "changed"}, {"n": 10}, {"n": 10}]):
        run = ada.wait(ada.act(run, "retry", {"inputs": {"rows": rows}}))

    assert sorted(call.json for call in standin.calls()) == [10, 10, 20, 30]


ORDER = """
    inputs: {rows: list}
    nodes: $nodes
    graphs:
      order:
        inputs: {item: object}
        nodes:
          cart: {block: http.request, with: {method: POST, url: $cart}}
          pay: {block: http.request, with: {method: POST, url: $pay}, from: {body.who: inputs.item.who, body.cart: cart.body}}
          mail: {block: flow.value, from: {value: inputs.item.mail}, after: pay}
"""
FAN_OUTS = {
    "each": {
        "all": {
            "block": "flow.each",
            "with": {"graph": "order", "on_item_error": "skip", "concurrency": 1},
            "from": {"items": "inputs.rows"},
        }
    },
    "stream of calls": {
        "walk": {"block": "flow.iterate", "from": {"items": "inputs.rows"}},
        "all": {
            "block": "flow.call",
            "with": {"graph": "order"},
            "from": {"inputs.item": "walk.item"},
            "concurrency": 1,
        },
    },
}


@pytest.mark.parametrize("nodes", FAN_OUTS.values(), ids=FAN_OUTS)
@pytest.mark.parametrize(
    ("lists", "paid"),
    [(["xaa", "aa"], "aax"), (["a", "na"], "an"), (["abc", "a", "abc"], "abc"), (["aB", "ab", "ba"], "ab")],
    ids=["equal", "inserted", "left out and restored", "mended"],
)
def test_each_item_is_paid_once_however_the_list_changes_between_retries(ada, standin, nodes, lists, paid):
    """An item in upper case lacks its address, and fails after it has paid."""
    first, *later = ([{"who": c.lower()} | ({"mail": 1} if c.islower() else {}) for c in text] for text in lists)
    document = graph(ORDER, nodes=nodes, cart=standin.on("/cart", *range(1, 9)), pay=standin.on("/pay", "ok"))
    run = ada.run(document, {"rows": first})
    for rows in later:
        run = ada.wait(ada.act(run, "retry", {"inputs": {"rows": rows}}))

    assert (run["status"], "".join(sorted(call.json["who"] for call in standin.calls("/pay")))) == ("completed", paid)
    assert len(standin.calls("/cart")) == len(paid)


def test_a_changed_value_stays_with_its_item_when_that_moves(ada, standin):
    pay = standin.on("/pay", lambda call: Reply(400) if call.json["who"] == "bad" else "ok")
    rows = [{"who": who, "mail": 1} for who in ("a", "bad", "c")]
    run = ada.run(graph(ORDER, nodes=FAN_OUTS["each"], cart=standin.on("/cart", 1), pay=pay), {"rows": rows})
    run = ada.wait(ada.act(run, "retry", {"from": "all:1:1.pay:1", "with": {"body": {"who": "fixed"}}}))
    ada.wait(ada.act(run, "retry", {"inputs": {"rows": rows[1:]}}))

    assert [call.json["who"] for call in standin.calls("/pay")] == ["a", "bad", "c", "fixed"]


def test_an_order_that_does_not_come_from_a_merge_still_counts(ada):
    run = ada.run(
        graph("""
        inputs: {rows: list}
        nodes:
          p: {block: flow.value}
          q: {block: flow.value}
          walk: {block: flow.iterate, from: {items: inputs.rows}}
          list: {block: flow.value, from: {value: {source: walk.item, collect: true}}, after: {source: [p, q], collect: true}}
          all: {block: flow.each, with: {graph: echo}, from: {items: inputs.rows}}
        outputs: {list: list.value, first: all.results.0.it}
        graphs: {echo: {inputs: {item: any}, nodes: {p: {block: flow.value}}, outputs: {it: inputs.item, both: {source: [inputs.item, p.value], collect: true}}}}
    """),
        {"rows": ["a", "b"]},
    )

    assert ada.wait(ada.act(run, "retry", {"inputs": {"rows": ["b", "a"]}}))["outputs"] == {
        "list": ["b", "a"],
        "first": "b",
    }
