import random
from dataclasses import asdict

import pytest

from perdure.services.agents.transcript import following
from perdure.services.agents.window import Window, fitted
from tests.support.agents import agent, calls, transcript
from tests.support.stack import eventually

READ = "read: {block: text.template, with: {template: \"{{ n }} {{ 'x' * 5000 }}\"}}"


def read(*numbers, **options):
    return calls(*(("read", {"values": {"n": n}}) for n in numbers), **options)


def growing(rng):
    """Each transcript that a turn would be given, with turns of three calls."""
    entries = []

    def add(kind, **content):
        entries.append(following(entries[-1] if entries else None, 0, kind, content))

    add("setup")
    for role in ("user", "assistant") * rng.randint(0, 3):
        add("history", role=role, text="h" * 500)
    add("objective", text="The task.")
    for turn in range(12):
        yield entries
        ids = [f"{turn}-{n}" for n in range(3)]
        add("reply", text="", native=None, calls=[{"id": call, "name": "t", "arguments": "{}"} for call in ids])
        for call in ids:
            add("result", call=call, text="r" * rng.choice([0, 100, 900, 3000]), failed=False)
        if turn == 4:
            add("person", text="Mind this.")


@pytest.mark.parametrize("seed", range(3))
def test_s28_at_every_size_a_window_keeps_the_task_and_each_call_with_its_result(seed):
    for room in range(0, 30_000, 97):
        window = Window()
        for entries in growing(random.Random(seed)):
            before, window = window, fitted(entries, window, room)
            shown = window.messages(entries)
            texts, ids = [message.text for message in shown], [call.id for message in shown for call in message.calls]

            assert ids == [message.call_id for message in shown if message.role == "tool"]
            assert ids[-3:] == [entry.content["call"] for entry in entries if entry.kind == "result"][-3:]
            assert ("The task." in texts, shown[0].role) == (True, "user")
            assert ("Mind this." in texts) == any(entry.kind == "person" for entry in entries)
            assert window.size(entries) <= max(room, 1500)
            assert window.dropped >= before.dropped
            assert window.messages([entry for entry in entries if before.shows(entry)]) == shown


@pytest.mark.parametrize("told", [True, False], ids=["limit set", "limit learned"])
def test_s28_a_long_transcript_fits_stays_readable_and_the_record_shows_each_request(ada, model, told):
    model.context_window = 12_000
    model.script(*(read(n, n + 100, n + 200) for n in range(12)), "Done.")
    run = ada.run(agent(READ, system="Be brief.", **{"context_tokens": 11_000} if told else {}))

    assert run["outputs"] == {"text": "Done."}
    assert sum(request.refusal is not None for request in model.requests) == (0 if told else 1)
    for turn, request in enumerate(model.requests, 1):
        recorded = ada.get(f"/runs/{run['id']}/steps/clerk:1.turn-{turn}/request")
        sent = [(m.role, m.text, m.call_id, list(map(asdict, m.calls))) for m in request.messages]
        assert [(m["role"], m["text"], m.get("call_id", ""), m.get("calls", [])) for m in recorded["messages"]] == sent
        assert (recorded["system"], request.system, sent[0][1]) == ("Be brief.", "Be brief.", "Do the job.")
    assert [len(entry["content"]["text"]) > 5000 for entry in transcript(ada, run) if entry["kind"] == "result"] == [
        True
    ] * 36


def test_an_objective_that_cannot_fit_fails_at_once(ada, model):
    model.context_window = 1000
    run = ada.run(agent(prompt="word " * 2000))

    assert (run["errors"][0]["code"], len(model.requests)) == ("context-too-long", 1)


def test_s13_a_long_loop_from_a_large_start_survives_a_kill_and_an_approval_and_stores_linearly(stack, ada, model):
    turns = 60
    model.keep = False

    def next_step(request):
        done = [int(message.text.split()[0]) for message in request.messages[-3:] if message.text[:1].isdigit()]
        if done[-1:] == [turns // 2] and "approved" not in request.messages[-1].text:
            return calls(("ask", {}))
        return "Done." if done[-1:] == [turns] else read(done[-1] + 1 if done else 1)

    model.script(next_step)
    document = agent(
        READ + ", ask: {block: human.approve}",
        "inputs: {task: string}",
        node="from: {prompt: inputs.task}",
        max_turns=200,
        context_tokens=260_000,
    )
    run = ada.start(document, {"task": "abc " * 200_000})
    eventually(lambda: model.count > 20)
    stack.kill("server")
    ada.decide(ada.pending(run)[0])

    assert ada.ended(run)["outputs"] == {"text": "Done."}
    assert len(ada.steps(run, node="read")) == turns
    stored = stack.sql("SELECT sum(octet_length(content::text)) FROM transcripts WHERE run_id = $1", run["id"])[0][0]
    assert stored < 800_000 + 6000 * turns
    assert sum(event.ByteSize() for history in stack.histories(run) for event in history.events) < 10_000 * turns
    with pytest.raises(Exception, match="never changed"):
        stack.sql("UPDATE transcripts SET turn = 0")
