"""Servers that speak a protocol in their own way, or badly."""

import gzip
import json

import pytest

from perdure import BlockError
from perdure.llm import calls
from perdure.llm.exchange import Message
from tests.support.standin import Reply, completion, message


def stream(*events):
    lines = (f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return Reply(200, "".join(lines).encode(), {"Content-Type": "text/event-stream"})


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.fixture
def odd(talk, standin):
    async def ask(reply, *messages):
        talk.url = standin.url
        standin.on("/chat/completions", reply)
        return await talk(*messages, model="compatible/m")

    return ask


async def test_calls_get_ids_of_their_own_however_they_come(odd):
    reply = await odd(
        stream(
            *(call("a", '{"n"', id="x", index=0), call(arguments=": 1}", index=0)),
            *(call("b", {"n": 2}, id="y", index=0), call("c", "", id="x", index=1), call("d", index=2), "[DONE]"),
        )
    )

    assert [(c.name, c.parsed) for c in reply.calls] == [("a", {"n": 1}), ("b", {"n": 2}), ("c", {}), ("d", {})]
    assert len({c.id for c in reply.calls if c.id}) == 4


async def test_thinking_that_a_router_streams_in_pieces_goes_back_whole(odd, standin):
    pieces = [{"type": "reasoning.text", "index": 0, **p} for p in ({"text": "A"}, {"text": "B"}, {"signature": "s"})]
    events = [delta(reasoning_details=[piece]) for piece in pieces]
    reply = await odd(stream(*events, call("a", "{}", id="x", extra_content={"signed": "t"}), delta("tool_calls")))
    await odd(completion("Done"), "Go", reply, Message("tool", "1", call_id="x"))

    sent = standin.calls()[1].json["messages"][1]
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "AB", "signature": "s"}]
    assert sent["tool_calls"][0]["extra_content"] == {"signed": "t"}


async def test_thinking_that_only_the_total_counts_is_charged(odd, talk):
    await odd(completion("Hi") | {"usage": {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 1000}})

    assert (talk.meter.tokens["input_tokens"], talk.meter.tokens["output_tokens"]) == (20, 980)


async def test_a_reply_that_anthropic_says_to_discard_is_paid_for_and_empty(talk, standin):
    body = message("Half", stop="schema_enforcement_failed")
    body["content"].append({"type": "tool_use", "id": "x", "name": "pay", "input": {}})
    talk.url, talk.protocol = standin.url, "messages"
    standin.on("/v1/messages", body)

    assert (await talk(), talk.meter.tokens["output_tokens"]) == (Message("assistant"), 20)


async def test_the_workers_own_settings_for_the_sdks_reach_no_server(streamed, model_server, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "X-Gateway: ours")
    await streamed()

    assert "ours" not in str(model_server.requests[0].headers)


async def test_a_character_split_between_events_is_joined(odd):
    assert (await odd(stream(delta(content="\ud83c"), delta("stop", content="\udf0a \ud83c")))).text == "🌊 \ufffd"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (stream(delta(content="Half")), "connection-lost"),
        (stream(), "connection-lost"),
        (stream("[DONE]"), "bad-reply"),
        (stream("{oops"), "bad-reply"),
        (stream(delta("stop", content=5)), "bad-reply"),
        (stream(delta(content="Half"), {"error": {"code": 502, "message": "Upstream"}}), "http-502"),
        (stream(delta(content="Half"), delta("abort"), "[DONE]"), "http-500"),
        (Reply(200, completion("Half", finish="insufficient_system_resource")), "http-500"),
        (stream(*[delta(content="x" * 1000)] * 30), "too-large"),
        (Reply(200, gzip.compress(b" " * 100_000), {"Content-Encoding": "gzip"}), "too-large"),
    ],
)
async def test_a_broken_reply_is_no_answer_and_its_cost_is_unknown(odd, talk, monkeypatch, reply, code):
    monkeypatch.setattr(calls, "MAX_REPLY_BYTES", 20_000)
    with pytest.raises(BlockError) as failure:
        await odd(reply)

    assert (failure.value.code, talk.meter.estimated) == (code, True)


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (400, {"message": "Please reduce the length of the messages or completion."}, "context-too-long"),
        (400, {"type": "exceed_context_size_error"}, "context-too-long"),
        (400, {"message": "This endpoint's maximum context length is 8192 tokens."}, "context-too-long"),
        (400, {"message": "input length and `max_tokens` exceed context limit"}, "context-too-long"),
        (413, {"type": "request_too_large"}, "context-too-long"),
        (400, {"message": "Your credit balance is too low to access the API."}, "quota-exhausted"),
        (400, {"code": "moderation_blocked"}, "model-refused"),
        (200, {"code": 401, "message": "No auth"}, "http-401"),
    ],
)
async def test_each_providers_wording_is_recognised(odd, talk, status, error, code):
    with pytest.raises(BlockError) as failure:
        await odd(Reply(status, {"error": error}))

    assert (failure.value.code, type(failure.value), talk.meter.estimated) == (code, BlockError, False)
