import asyncio
import json
from dataclasses import replace

import pytest

from perdure import BlockError, TryAgain
from perdure.llm.calls import protocol_of
from perdure.llm.exchange import Endpoint, Image, Message, Request, Tool, ToolCall
from perdure.testing import Answer, Failure
from perdure.testing.media import pixel

TOOLS = [Tool("find", "Finds.", {"type": "object", "properties": {"q": {"type": "string"}, "in": {"type": "array"}}})]
PIXEL = Image("image/png", pixel())


def results(reply):
    return [Message("tool", "found", call_id=call.id) for call in reply.calls]


async def test_text_thinking_calls_and_usage_come_through(each, model_server):
    calls = [("find", {"q": "tides and wäves 🌊"}), ("find", '{"q": "bro')]
    model_server.script(Answer("Let me look that up.", calls, "I should search.", (100, 20), cached=(30, 10)))
    reply = await each(system="Be brief", tools=TOOLS)

    [request] = model_server.requests
    assert (request.protocol, request.system, request.tools[0].name) == (each.protocol, "Be brief", "find")
    assert [(call.name, call.parsed) for call in reply.calls] == [calls[0], ("find", None)]
    assert (reply.text, reply.calls[1].arguments) == ("Let me look that up.", '{"q": "bro')
    for kind, whole in {"text": reply.text, "thinking": "I should search."}.items():
        pieces = [text for shown, text in each.shown if shown == kind]
        assert ("".join(pieces), len(pieces) > 1) == (whole, each.stream)
    assert each.meter.tokens == {
        "input_tokens": 100,
        "output_tokens": 20,
        "cached_tokens": 30,
        "cache_write_tokens": 10,
    }


async def test_thinking_goes_back_to_its_own_model_and_to_no_other(each, model_server):
    model_server.script(Answer("Looking.", [("find", {})], "I should search."), "Done")
    reply = await each(tools=TOOLS)
    stored = replace(reply, native=json.loads(json.dumps(reply.native)))
    await each("Go", stored, *results(reply), tools=TOOLS)
    await each("Go", stored, *results(reply), tools=TOOLS, model=each.request().model.split("/")[0] + "/other")

    own, other = (request.messages[1] for request in model_server.requests[1:])
    assert ("I should search." in str(own.native), own.text, other.native) == (True, "Looking.", None)
    with pytest.raises(BlockError, match="must be passed back"):
        await each("Go", replace(reply, native=None), *results(reply), tools=TOOLS)


async def test_thinking_that_is_bound_to_its_history_is_left_out_once_that_changes(talk, model_server):
    model, _ = "anthropic/claude-opus-5-5", model_server.script(Answer(calls=[("find", {})], thinking="Hm."), "Done")
    reply = await talk("A long objective", model=model)
    await talk("A long objective", reply, *results(reply), model=model)
    await talk("A summary", reply, *results(reply), model=model)

    assert [bool(request.messages[1].native) for request in model_server.requests[1:]] == [True, False]


async def test_any_history_is_accepted(streamed, model_server):
    odd = ['{"q": ', "[1]", "", "null", '{"q": NaN}', '{"q": 1e999}']
    first = Message("assistant", " ", calls=[ToolCall(f"f.x:{n}", "no such.tool", a) for n, a in enumerate(odd)])
    again = Message("assistant", calls=[ToolCall("f.x:0", "", "{}"), ToolCall("call_0", "find", "{}")])
    history = [
        *("Go", "", first, *(Message("tool", "", call_id=call.id, failed=True) for call in first.calls)),
        *(again, Message("tool", "A", [PIXEL], call_id="f.x:0"), Message("tool", "\n", call_id="call_0")),
        *("And this", Message("assistant"), Message("user", "and this", [PIXEL])),
    ]

    assert (await streamed(*history, tools=TOOLS, cache=True)).text == "OK"
    seen = model_server.requests[0].messages
    assert [image for message in seen for image in message.images] == [PIXEL] * 2
    assert (seen[2].calls[0].parsed, seen[-1].text) == ({"invalid_arguments": '{"q": '}, "and this")


async def test_an_empty_reply_is_returned_as_it_is(each, model_server):
    model_server.script(Answer(thinking="Hm."))
    reply = await each()

    assert (reply.text, reply.calls) == ("", ())
    await each("Go", reply, "Say something")


@pytest.mark.parametrize(
    ("reply", "code", "again", "cost"),
    [
        (Answer("Half", ending="cut-off"), "cut-off", False, "known"),
        (Answer("No", ending="refused"), "model-refused", False, "known"),
        (Answer("Half of it", ending="broken"), "connection-lost", True, "unknown"),
        (Failure(400), "http-400", False, "none"),
        (Failure(404), "http-404", False, "none"),
        (Failure(429), "http-429", True, "none"),
        (Failure(529), "http-529", True, "none"),
        (Failure(500, headers={"x-should-retry": "false"}), "http-500", False, "none"),
        (Failure(402), "quota-exhausted", False, "none"),
    ],
)
async def test_what_is_no_answer_is_sorted_and_billed(each, model_server, reply, code, again, cost):
    model_server.script(reply)
    with pytest.raises(BlockError) as failure:
        await each()

    billed = "unknown" if each.meter.estimated else "known" if each.meter.charged else "none"
    assert (failure.value.code, isinstance(failure.value, TryAgain), billed) == (code, again, cost)
    assert model_server.count == 1


@pytest.mark.parametrize(
    ("text", "error", "code", "again"),
    [
        ("Half", Failure(500), "http-500", True),
        ("", Failure(429), "http-429", True),
        ("", Failure(400), "http-400", False),
        ("", Failure(400, "prompt is too long", "context_length_exceeded"), "context-too-long", False),
        ("", Failure(402, code="insufficient_quota"), "quota-exhausted", False),
    ],
)
async def test_an_error_inside_a_stream_is_sorted_too(streamed, model_server, text, error, code, again):
    model_server.script(Answer(text, error=error))
    with pytest.raises(BlockError) as failure:
        await streamed()

    assert (failure.value.code, isinstance(failure.value, TryAgain)) == (code, again)
    assert streamed.meter.estimated == bool(text)


async def test_a_request_beyond_the_window_is_known_for_that(streamed, model_server):
    model_server.context_window = 100
    with pytest.raises(BlockError) as failure:
        await streamed("word " * 100)

    assert (failure.value.code, type(failure.value)) == ("context-too-long", BlockError)


@pytest.mark.parametrize(
    ("failure", "after"),
    [
        (Failure(429, headers={"retry-after": "7"}), 7),
        (Failure(503, headers={"retry-after": "7", "retry-after-ms": "1500"}), 1.5),
        (Failure(429, headers={"retry-after-ms": "nan"}), None),
        (Failure(429, code="insufficient_quota", headers={"retry-after": "7"}), "never"),
    ],
)
async def test_the_providers_back_off_is_honoured(talk, model_server, failure, after):
    model_server.script(failure)
    with pytest.raises(BlockError) as raised:
        await talk()

    assert getattr(raised.value, "after", "never") == after


async def test_a_cancel_closes_the_stream(streamed, model_server):
    model_server.script(Answer("word " * 200, pause=0.02))
    streamed.shown, talking = [], asyncio.ensure_future(streamed())
    async with asyncio.timeout(30):
        while not streamed.shown:
            await asyncio.sleep(0.01)
        talking.cancel()
        while not model_server.requests[0].abandoned:
            await asyncio.sleep(0.01)

    assert talking.cancelled()


async def test_anthropic_gets_breakpoints_only_when_asked(talk, model_server):
    talk.protocol, reply = "messages", Message("assistant", calls=[ToolCall("a", "find", "{}")])
    for cache in (False, True):
        await talk("Go", reply, *results(reply), system="Be brief", tools=TOOLS, cache=cache)

    plain, cached = (request.body for request in model_server.requests)
    ends = [cached["system"][-1], *(turn["content"][-1] for turn in cached["messages"])]
    assert ("cache_control" in str(plain), ["cache_control" in end for end in ends]) == (
        False,
        [True, True, False, True],
    )


@pytest.mark.parametrize(
    ("model", "api", "sent"),
    [
        ("openai/o3", None, {"reasoning_effort": "medium"}),
        ("openai/o3", "responses", {"reasoning": {"effort": "medium", "summary": "auto"}, "store": False}),
        ("openrouter/a/b", None, {"reasoning": {"effort": "medium"}}),
        ("anthropic/claude-haiku-4-5", None, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("anthropic/claude-opus-5-6", None, {"output_config": {"effort": "medium"}}),
    ],
)
async def test_reasoning_is_asked_for_in_each_models_way(talk, model_server, model, api, sent):
    await talk(model=model, api=api, reasoning="medium")

    assert {key: model_server.requests[0].body[key] for key in sent} == sent


def test_only_openais_own_address_gets_responses_unasked():
    own, other, request = (
        Endpoint("https://api.openai.com/v1/", ""),
        Endpoint("http://x/v1", ""),
        Request("openai/m", []),
    )
    cases = [(request, own), (request, other), (replace(request, stop=["."]), own), (replace(request, api="chat"), own)]

    assert [protocol_of(*case) for case in cases] == ["responses", "chat", "chat", "chat"]
