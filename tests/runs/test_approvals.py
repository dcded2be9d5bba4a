import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from perdure.errors import PerdureError
from tests.support.stack import eventually, graph

DATA = {"order": "A-7", "amount": 50, "lines": [{"sku": "k"}]}


def asking(standin, **terms):
    return graph(
        """
        nodes:
          ask: {block: human.approve, with: $terms}
          pay: {block: http.request, with: {method: POST, url: $url}, from: {body: ask.approved}}
        outputs: {approved: ask.approved, rejected: ask.rejected, expired: ask.expired, comment: ask.comment}
    """,
        terms={"data": DATA, **terms},
        url=standin.on("/pay", "ok"),
    )


def attempt(user, approval, approve=True, **options):
    return user.raw("POST", f"/approvals/{approval['id']}/decision", json={"approve": approve, **options})


def test_a_rejection_takes_its_branch_with_the_comment(ada, standin):
    run = ada.run(asking(standin))
    decided = ada.decide(ada.pending(run)[0], False, comment="Too much\0 {{ x }}")

    assert ada.wait(run)["outputs"] == {"rejected": DATA, "comment": "Too much\0 {{ x }}"}
    assert (decided["status"], decided["decided_by"], bool(decided["decided_at"]), standin.calls()) == (
        "rejected",
        "ada",
        True,
        [],
    )


def test_a_repeated_click_succeeds_and_another_decision_is_told_who_was_first(ada, standin):
    run = ada.run(asking(standin, editable=True))
    [approval] = ada.pending(run)
    first = ada.decide(approval)

    assert ada.decide(approval) == ada.decide(approval, data=DATA) == first
    for other in (attempt(ada, approval, False), attempt(ada, approval, data=DATA | {"amount": 1})):
        assert (other.status_code, other.json()["code"]) == (409, "already-decided")
        assert f"approved by ada at {first['decided_at'][:10]}" in other.json()["message"]
    assert (ada.wait(run)["status"], len(standin.calls())) == ("completed", 1)


def test_of_racing_decisions_one_side_wins(ada, standin):
    paid = 0
    for _ in range(5):
        run = ada.run(asking(standin))
        [approval] = ada.pending(run)
        with ThreadPoolExecutor(6) as pool:
            codes = list(pool.map(lambda yes: attempt(ada, approval, yes).status_code, [True, False] * 3))  # noqa: B023
        [decided] = ada.approvals(run, None)
        paid += (won := decided["status"] == "approved")

        assert codes == ([200, 409] if won else [409, 200]) * 3
        assert (len(decided["votes"]), decided["status"] in ada.wait(run)["outputs"]) == (1, True)
    assert len(standin.calls()) == paid


def test_a_cancelled_run_refuses_a_decision(ada, standin):
    run = ada.run(asking(standin))
    [approval] = ada.pending(run)
    ada.act(run, "cancel")

    assert attempt(ada, approval).json()["code"] == "withdrawn"
    assert (ada.ended(run)["status"], standin.calls()) == ("cancelled", [])


def test_only_a_named_approver_decides_and_fetching_a_link_decides_nothing(ada, standin):
    bo, cy, eve = ada.member("bo"), ada.member("cy"), ada.member("eve", "viewer")
    run = ada.run(asking(standin, approvers=["bo", "eve"]))
    [approval] = ada.pending(run)
    for method in ("GET", "HEAD"):
        assert bo.raw(method, f"/approvals/{approval['id']}/decision?approve=true").status_code == 405
        assert (
            httpx2.request(method, f"{bo.url}/api/v1/approvals/{approval['id']}/decision", trust_env=False).status_code
            == 401
        )

    assert [attempt(user, approval).status_code for user in (cy, ada, eve)] == [403, 403, 403]
    assert bo.decide(approval)["decided_by"] == "bo"


def test_required_approvals_come_from_different_people_for_the_same_data(ada, standin):
    bo, cy = ada.member("bo"), ada.member("cy")
    run = ada.run(asking(standin, required=2, editable=True))
    [approval] = ada.pending(run)

    assert [ada.decide(approval)["status"] for _ in range(2)] == ["pending", "pending"]
    edited = bo.decide(approval, data=DATA | {"amount": 40})
    assert edited["status"] == "pending"
    for stale in ({}, {"digest": approval["digest"]}, {"data": DATA}):
        assert attempt(cy, approval, **stale).json()["code"] == "data-changed"
    decided = cy.decide(approval, digest=edited["digest"])

    assert [vote["by"] for vote in decided["votes"]] == ["ada", "bo", "cy"]
    assert ada.wait(run)["outputs"]["approved"]["amount"] == standin.calls()[0].json["amount"] == 40


@pytest.mark.parametrize(
    ("editable", "data", "path"),
    [
        (False, DATA | {"amount": 40}, None),
        (True, DATA | {"amount": "40"}, "data.amount"),
        (True, DATA | {"amount": True}, "data.amount"),
        (True, {"amount": 40, "lines": []}, "data.order"),
        (True, DATA | {"lines": [{"sku": "k"}, {"sku": 5}]}, "data.lines[1].sku"),
        (True, "all of it", "data"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_and_decides_nothing(ada, standin, editable, data, path):
    run = ada.run(asking(standin, editable=editable))
    [approval] = ada.pending(run)
    refusal = attempt(ada, approval, data=data)

    assert (refusal.status_code, refusal.json().get("problems", [{"path": None}])[0]["path"]) == (422, path)
    assert ada.approvals(run) == [approval]


@pytest.mark.history("expiry")
def test_expiry_is_a_branch_and_a_late_answer_is_refused(ada):
    run = ada.start(
        graph("""
        nodes:
          first: {block: human.approve, with: {data: 1, timeout: 300ms}}
          second: {block: human.approve, from: {data: first.expired}}
        outputs: {by: second.approved}
    """)
    )
    [expired] = eventually(lambda: ada.approvals(run, "expired"))
    assert attempt(ada, expired).json()["code"] == "expired"
    [second] = ada.pending(run)
    ada.decide(second)

    assert (second["node"], ada.wait(run)["outputs"]) == ("second", {"by": 1})


def test_an_answer_at_the_deadline_takes_exactly_one_branch(ada, standin):
    accepted = 0
    for delay in (0.2, 0.26, 0.28, 0.3, 0.34):
        run = ada.start(asking(standin, timeout="300ms"))
        [approval] = eventually(lambda: ada.approvals(run, None))  # noqa: B023
        time.sleep(delay)
        accepted += (won := attempt(ada, approval).is_success)

        assert set(ada.ended(run)["outputs"]) == {"approved" if won else "expired", "comment"}
    assert len(standin.calls()) == accepted


def test_reminders_are_logged_until_the_decision(ada, standin):
    run = ada.run(asking(standin, remind="200ms"))
    eventually(lambda: [event["type"] for event in ada.log(run)].count("approval.reminder") >= 2)
    ada.decide(ada.pending(run)[0])

    assert ada.wait(run)["status"] == "completed"


def test_a_run_waits_for_an_approval_at_the_end_of_each_branch(ada):
    run = ada.run(graph("nodes: {left: {block: human.approve}, right: {block: human.approve}}"))
    one, other = ada.pending(run, 2)
    ada.decide(one)

    assert [wait["node"] for wait in ada.wait(run)["waiting_for"]] == [other["node"]]
    ada.decide(other)
    assert ada.wait(run)["status"] == "completed"


FAN = """
    nodes: {all: {block: flow.each, with: {items: [10, 20, 30, 40], graph: outer, concurrency: $width}}}
    outputs: {results: all.results}
    graphs:
      outer:
        inputs: {item: number}
        nodes: {inner: {block: flow.call, with: {graph: inner}, from: {inputs.amount: inputs.item}}}
        outputs: {paid: inner.outputs.paid}
      inner:
        inputs: {amount: number}
        nodes: {ask: {block: human.approve, from: {data: inputs.amount}}}
        outputs: {paid: ask.approved}
"""


@pytest.mark.history("nested-approvals")
def test_each_answer_in_a_fan_out_reaches_its_own_item(ada):
    run = ada.start(graph(FAN, width=4))
    for approval in sorted(ada.pending(run, 4), key=lambda approval: -approval["data"]):
        ada.decide(approval, approval["data"] != 20)

    assert ada.wait(run)["outputs"] == {"results": [{"paid": 10}, {}, {"paid": 30}, {"paid": 40}]}


def test_approving_the_rest_covers_those_waiting_and_those_to_come_in_that_run_only(ada):
    run, other = ada.start(graph(FAN, width=2)), ada.start(graph(FAN, width=2))
    ada.decide(ada.pending(run, 2)[0], rest=True)

    assert len(ada.wait(run)["outputs"]["results"]) == 4
    assert [(a["status"], a["decided_by"]) for a in ada.approvals(run, None)] == [("approved", "ada")] * 4
    assert len(ada.pending(other, 2)) == 2


GUARDED = """
    nodes:
      pay:
        block: http.request
        with: {method: POST, url: $url, body: {amount: 50}}
        approval: {editable: true}
    outputs: {body: pay.body, why: pay.error}
"""


@pytest.mark.history("guard")
def test_a_guarded_step_runs_with_exactly_the_inputs_that_were_approved(ada, standin):
    run = ada.run(graph(GUARDED, url=standin.on("/pay", "ok")))
    [approval] = ada.pending(run)
    assert (approval["data"], standin.calls()) == (
        {"method": "POST", "url": f"{standin.url}/pay", "body": {"amount": 50}},
        [],
    )
    assert attempt(ada, approval, data=approval["data"] | {"method": "STEAL"}).status_code == 422
    ada.decide(approval, data=approval["data"] | {"body": {"amount": 40}})

    assert (ada.wait(run)["outputs"], [call.json for call in standin.calls()]) == ({"body": "ok"}, [{"amount": 40}])


def test_a_guarded_step_that_is_rejected_fails_without_running(ada, standin):
    run = ada.run(graph(GUARDED, url=standin.on("/pay", "ok")))
    ada.decide(ada.pending(run)[0], False, comment="No.")

    assert ada.wait(run)["outputs"] == {
        "why": {"code": "rejected", "message": "ada rejected the step: No.", "node": "pay"}
    }
    assert standin.calls() == []


def test_a_guard_shows_the_filled_template_and_an_edit_of_it_stays_text(ada):
    run = ada.run(
        graph("""
        nodes: {text: {block: text.template, with: {template: "Hi {{ n }}", values: {n: 1}}, approval: {editable: true}}}
        outputs: {text: text.text}
    """)
    )
    [approval] = ada.pending(run)
    assert approval["data"]["template"] == "Hi 1"
    ada.decide(approval, data=approval["data"] | {"template": "{{ n }}"})

    assert ada.wait(run)["outputs"] == {"text": "{{ n }}"}


def test_sensitive_blocks_wait_in_that_safe_mode_even_in_a_stored_graph(ada, standin):
    callee = graph("nodes: {get: {block: http.request, with: {url: $url}}}", url=standin.on("/x", 1))
    ada.post("/graphs", callee | {"name": "callee"})
    caller = "settings: {wait_for_sensitive: $mode}\nnodes: {call: {block: flow.call, with: {graph: callee@1}}}"
    run = ada.run(graph(caller, mode=True))

    assert ([approval["node"] for approval in ada.approvals(run)], standin.calls()) == (["get"], [])
    assert ada.run(graph(caller, mode=False))["status"] == "completed"


def test_reviews_can_be_waived_but_a_guard_cannot(ada, standin):
    waived = {"settings": {"wait_for_review": False}}

    assert ada.run(asking(standin) | waived)["outputs"] == {"approved": DATA, "comment": ""}
    assert ada.run(graph(GUARDED, url=standin.url) | waived)["status"] == "waiting"


@pytest.mark.history("withdrawal")
def test_a_failure_elsewhere_withdraws_the_approval(ada):
    run = ada.run(
        graph("""
        nodes:
          ask: {block: human.approve}
          go: {block: flow.wait, with: {signal: go}}
          bad: {block: flow.fail, after: go}
    """)
    )
    [approval] = ada.pending(run)
    ada.act(run, "signals/go")

    assert ada.ended(run)["status"] == "failed"
    with pytest.raises(PerdureError, match="withdrawn"):
        ada.decide(approval)


@pytest.mark.history("operator-signal")
def test_an_operator_decides_by_signal_and_a_malformed_one_harms_nothing(stack, ada, standin):
    run = ada.run(asking(standin, editable=True))
    for arguments in ([], ["yes"], [{"approve": "yes"}, 2], [{"approve": True, "data": 5}], [{"seq": "x"}]):
        stack.signal(run, "decision", *arguments)
    eventually(lambda: [event["type"] for event in ada.log(run)].count("decision.refused") == 4)
    stack.signal(run, "decision", {"approve": True, "data": DATA | {"amount": 40}, "comment": "From the UI"})

    assert ada.ended(run)["outputs"] == {"approved": DATA | {"amount": 40}, "comment": "From the UI"}
    assert ada.approvals(run, None)[0]["decided_by"] == "temporal"


def test_a_signal_cannot_stand_in_for_a_named_approver(stack, ada, standin):
    run = ada.run(asking(standin, approvers=["bo"]))
    stack.signal(run, "decision", {"approve": True})
    stack.signal(run, "decision", {"seq": 1, "kind": "wake", "step": "ask:1", "status": "approved"})
    eventually(lambda: "decision.refused" in [event["type"] for event in ada.log(run)])

    assert (ada.wait(run)["status"], standin.calls()) == ("waiting", [])
    ada.member("bo").decide(ada.pending(run)[0])
    assert ada.ended(run)["status"] == "completed"


def test_a_signal_sent_twice_does_not_approve_the_next_question(stack, ada):
    run = ada.run(graph("nodes: {a: {block: human.approve}, b: {block: human.approve, after: a}}"))
    stack.signal(run, "decision", {"approve": True})
    eventually(lambda: [approval["node"] for approval in ada.approvals(run)] == ["b"])
    stack.signal(run, "decision", {"approve": True})
    eventually(lambda: "decision.refused" in [event["type"] for event in ada.log(run)])

    assert [approval["node"] for approval in ada.approvals(run)] == ["b"]
    stack.signal(run, "decision", {"approve": True, "approval": "b:1"})
    assert ada.ended(run)["status"] == "completed"


def test_an_approval_that_nobody_can_decide_says_so(ada, standin):
    assert [warning["code"] for warning in ada.run(asking(standin, approvers=["nobdy"]))["warnings"]] == [
        "too-few-approvers"
    ]
    assert ada.run(asking(standin, approvers=["ada"]))["warnings"] == []
