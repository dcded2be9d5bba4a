import json
import re
from decimal import Decimal

import pytest

from perdure import BlockError, CallAgain, Credential, TryAgain
from perdure.blocks.network import Network
from perdure.llm.exchange import Image
from perdure.testing import Answer
from perdure.testing.media import pixel
from tests.support.stack import eventually, graph
from tests.support.standin import Held, Reply, completion, message

FIELDS = {"order": "string", "amount": {"type": "number", "description": "In euros."}}
SHAPE = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "amount": {"type": "number", "description": "In euros."}},
    "required": ["order", "amount"],
    "additionalProperties": False,
}
NODE = {"$ref": "#/$defs/n"}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


@pytest.fixture
def ask(run, standin):
    """No host is allowed, so each of these calls also shows that a credential's base_url is."""
    run.network = Network()

    async def call(block, model, reply, **inputs):
        provider = model.partition("/")[0]
        standin.on("/v1/messages" if provider == "anthropic" else "/v1/chat/completions", reply)
        credential = Credential(provider, provider, "model-key", standin.url + "/v1" * (provider != "anthropic"))
        return await run(block, credential=credential, model=model, **{"prompt": "Go"} | inputs)

    return call


async def test_openai_gets_only_what_is_set_and_is_charged_its_published_price(ask, run, standin):
    result = await ask(
        "ai.generate",
        "openai/gpt-5-mini",
        completion("Hi", tokens=(1000, 1000)),
        system="Be {{ x }}",
        values={"x": "brief"},
    )

    [call] = standin.calls()
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Go"}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert call.json == {"model": "gpt-5-mini", "messages": messages, "max_completion_tokens": 4096, **streamed}
    assert (result, call.headers["authorization"], run.attempt.meter.charged) == (
        {"text": "Hi"},
        "Bearer model-key",
        Decimal("0.225"),
    )


async def test_anthropic_gets_the_messages_format(ask, standin):
    result = await ask("ai.generate", "anthropic/claude-haiku-4-5", message("Hi"), system="Be brief", max_tokens=50_000)

    [call] = standin.calls()
    assert call.json == {
        "model": "claude-haiku-4-5",
        "max_tokens": 50_000,
        "system": "Be brief",
        "messages": [{"role": "user", "content": "Go"}],
        "stream": True,
    }
    assert (result, call.headers["authorization"]) == ({"text": "Hi"}, "Bearer model-key")


async def test_extract_asks_each_provider_for_the_shape_in_its_own_way(ask, standin):
    data, text = {"order": "A", "amount": 5}, '{"order": "A", "amount": 5}'
    assert await ask("ai.extract", "openai/m", completion(text), fields=FIELDS) == {"data": data}
    assert await ask("ai.extract", "anthropic/m", message(text), fields=FIELDS) == {"data": data}
    assert await ask("ai.extract", "openrouter/a/b", completion(f"```json\n{text}\n```"), fields=FIELDS) == {
        "data": data
    }

    openai, anthropic, other = (call.json for call in standin.calls())
    assert openai["response_format"]["json_schema"] == {"name": "result", "schema": SHAPE, "strict": True}
    assert anthropic["output_config"] == {"format": {"type": "json_schema", "schema": SHAPE}}
    assert (other["model"], other["max_tokens"], "In euros." in other["messages"][0]["content"]) == ("a/b", 4096, True)


@pytest.mark.parametrize(
    "text", ["Sure!", '{"order": "A"}', '{"order": "A", "amount": "5"}', '{"order": "A", "amount": NaN}', "null"]
)
async def test_a_reply_of_the_wrong_shape_is_never_passed_on(ask, text):
    with pytest.raises(TryAgain) as failure:
        await ask("ai.extract", "openai/m", completion(text), fields=FIELDS)

    assert failure.value.code == "bad-reply"


async def test_a_schema_cannot_make_the_worker_fetch_anything(ask, standin):
    with pytest.raises(BlockError, match="refers to"):
        await ask("ai.extract", "openai/m", completion("1"), schema={"$ref": standin.on("/schema", {})})

    assert standin.calls("/schema") == []


async def test_a_schema_that_no_reply_could_be_checked_against_is_refused_unsent(ask, standin):
    with pytest.raises(BlockError, match=r"refers to .*Adress"):
        await ask("ai.extract", "openai/m", completion({"a": 1}), schema={"properties": {"a": {"$ref": "#/Adress"}}})

    assert standin.calls() == []


@pytest.mark.parametrize(
    ("model", "reply", "code", "again"),
    [
        ("openai/m", Reply(401, {"error": {"message": "Bad key model-key"}}), "http-401", False),
        ("openai/m", Reply(200, b"<html>"), "bad-reply", True),
        ("openai/m", {"choices": []}, "bad-reply", True),
        ("anthropic/m", Reply(529, {"type": "error"}), "http-529", True),
        ("anthropic/m", Reply(0), "connection-lost", True),
        ("anthropic/m", {"type": "message"}, "bad-reply", True),
        ("anthropic/m", message("half", stop="max_tokens"), "cut-off", False),
        ("anthropic/m", message("", stop="refusal"), "model-refused", False),
    ],
)
async def test_failures_are_sorted_and_the_sdks_do_not_retry(ask, standin, model, reply, code, again):
    with pytest.raises(BlockError) as failure:
        await ask("ai.generate", model, reply)

    assert (failure.value.code, isinstance(failure.value, TryAgain), len(standin.calls())) == (code, again, 1)
    assert "model-key" not in failure.value.message


@pytest.fixture
def ai(run, model_server):
    """Runs a block against the scripted server. What it holds must cover what it costs."""

    async def call(block, *replies, model="openai/gpt-4o", **inputs):
        model_server.script(*[json.dumps(reply) if isinstance(reply, dict) else reply for reply in replies or ["OK"]])
        result = await run(block, credential=Credential("c", "p", "model-key", model_server.url), model=model, **inputs)
        assert (run.attempt.meter.charged or 0) <= await run.attempt.most_cost()
        return result

    return call


@pytest.mark.parametrize("model", ["openai/gpt-4o", "anthropic/claude-haiku-4-5"])
async def test_images_come_from_files_and_urls(ai, run, standin, model_server, model):
    run.files["ref"] = b"GIF89a..."
    url = standin.on("/moved", Reply(302, b"", {"Location": standin.on("/a.jpg", Reply(200, pixel()))}))
    await ai("ai.generate", model=model, prompt="Look", images=[{"file": "ref", "name": "a.png"}, url])

    [seen] = model_server.requests[0].messages
    assert (seen.text, seen.images) == ("Look", (Image("image/gif", b"GIF89a..."), Image("image/png", pixel())))
    assert len(standin.calls()) == 2


@pytest.mark.parametrize(("model", "detail"), [("openai/gpt-5.5", "high"), ("ollama/m", None)])
async def test_openai_is_asked_to_scale_an_image_down_to_what_was_held(ai, run, model_server, model, detail):
    run.files["ref"] = pixel()
    await ai("ai.generate", model=model, prompt="Look", images=[{"file": "ref", "name": "a.png"}])

    assert model_server.requests[0].body["messages"][0]["content"][0]["image_url"].get("detail") == detail


async def test_an_image_that_cannot_be_had_costs_nothing(ai, run, standin, model_server):
    async def failure(url):
        with pytest.raises(BlockError) as raised:
            await ai("ai.generate", prompt="Look", images=[url])
        assert (run.attempt.meter.charged, run.attempt.meter.estimated, model_server.count) == (0, False, 0)
        return raised.value.code

    urls = [standin.on("/page", Reply(200, b"<html>")), standin.on("/drop", Reply(0)), f"{standin.url}/none"]
    assert [await failure(url) for url in urls] == ["invalid-input", "connection-lost", "http-404"]
    run.network = Network()
    assert await failure(f"{model_server.url}/a.png") == "address-refused"


async def test_classify_gives_one_of_its_labels_and_no_other(ai, model_server):
    labels = {"bug": "Something is broken.", "question": "Anything else."}
    answer = {"reason": "It crashes.", "label": "bug"}

    assert await ai("ai.classify", answer, prompt="It crashes", labels=labels) == answer
    assert "Something is broken." in model_server.requests[0].system
    with pytest.raises(TryAgain, match="shape"):
        await ai("ai.classify", answer | {"label": "praise"}, prompt="Nice", labels=[*labels])


@pytest.mark.parametrize(("answer", "pin"), [(True, "then"), (False, "else")])
async def test_condition_sends_its_value_one_way(ai, model_server, answer, pin):
    result = await ai("ai.condition", {"reason": "So.", "answer": answer}, prompt="Urgent?", value={"t": "{{ x }}"})

    assert result == {pin: {"t": "{{ x }}"}, "reason": "So."}
    assert '{"t": "{{ x }}"}' in model_server.requests[0].messages[0].text


async def test_list_gives_texts_or_records_up_to_its_limit(ai):
    records = [{"name": "Mug", "tags": []}]

    assert await ai("ai.list", {"items": [*"abc"]}, prompt="Go", limit=2) == {"items": ["a", "b"], "item": "b"}
    fields = {"name": "string", "tags": "list"}
    assert (await ai("ai.list", {"items": records}, prompt="Go", fields=fields))["items"] == records


@pytest.mark.parametrize("options", [{}, {"api": "responses"}, {"model": "anthropic/claude-haiku-4-5"}])
@pytest.mark.parametrize(
    ("shape", "data"),
    [
        ({"fields": {"a": "list", "b": "object", "c": "any"}}, {"a": [1], "b": {"x": 1}, "c": None}),
        ({"schema": {"type": "array", "items": {"type": "integer", "minimum": 1}}}, [1, 2]),
        ({"schema": holding({"type": "string", "enum": ['27" screen', "two\nlines"]})}, {"a": '27" screen'}),
        ({"fields": {'size in "': "number"}}, {'size in "': 27}),
        ({"schema": holding({"type": "array", "items": {"$ref": "#"}})}, {"a": [{"a": []}]}),
        ({"schema": holding(NODE) | {"$defs": {"n": holding({"type": "array", "items": NODE})}}}, {"a": {"a": []}}),
        ({"schema": holding({"$ref": "#/definitions/n"}) | {"definitions": {"n": {"type": "null"}}}}, {"a": None}),
    ],
)
async def test_extract_asks_for_any_shape_in_a_way_that_is_taken(ai, model_server, options, shape, data):
    assert await ai("ai.extract", json.dumps(data), prompt="Go", **options, **shape) == {"data": data}
    assert model_server.requests[0].schema or "schema" in model_server.requests[0].system


@pytest.mark.parametrize(
    ("schema", "enforced"),
    [
        (holding(NODE) | {"$defs": {"n": holding({"type": "null"})}}, True),
        (holding(NODE) | {"$defs": {"n": {"type": ["object", "null"]}}}, False),
        (holding({"type": "object", "properties": {}}), False),
        (holding(holding({"type": "null"}) | {"additionalProperties": {"type": "number"}}), False),
        (holding(holding({"type": "null"}) | {"patternProperties": {"^x": {"type": "number"}}}), False),
    ],
)
async def test_anthropic_is_not_made_to_forbid_fields_that_a_schema_asks_for(ai, model_server, schema, enforced):
    await ai("ai.extract", {"a": {"a": None}}, model="anthropic/claude-haiku-4-5", prompt="Go", schema=schema)

    [request] = model_server.requests
    assert (request.schema is not None, "schema" in request.system) == (enforced, not enforced)


async def test_a_conversation_feeds_its_next_turn(ai, model_server):
    first = await ai("ai.conversation", "Hello", messages=[{"role": "system", "content": "Be kind"}], prompt="Hi")
    second = await ai("ai.conversation", "Fine", messages=first["messages"], prompt="And you?")

    request = model_server.requests[1]
    assert (request.system, [message.text for message in request.messages]) == ("Be kind", ["Hi", "Hello", "And you?"])
    with pytest.raises(BlockError, match="nothing to answer"):
        await ai("ai.conversation", messages=second["messages"])


async def test_embed_keeps_the_order_across_batches_and_is_charged_for_each(ai, run, model_server):
    model, texts = "openai/text-embedding-3-small", [f"text {number}" for number in range(70)]
    one = await ai("ai.embed", model=model, text="text 69", dimensions=32)
    many = await ai("ai.embed", Answer(tokens=(50, 0)), model=model, text=texts, dimensions=32)

    assert (len(many["vectors"]), many["vectors"][69], len(one["vector"])) == (70, one["vector"], 32)
    assert (model_server.count, run.attempt.meter.charged) == (3, Decimal("0.0002"))


async def test_an_image_is_stored_as_a_file_and_charged_by_its_tokens(ai, run, model_server):
    result = await ai("ai.image", Answer(tokens=(100, 1000)), model="openai/gpt-image-2.5-flare", prompt="A tide")

    assert (result["image"]["name"], run.files[result["image"]["file"]]) == ("image.png", pixel())
    assert model_server.requests[0].body == {"model": "gpt-image-2.5-flare", "prompt": "A tide"}
    assert run.attempt.meter.charged == Decimal("3.05")


def marks(request):
    """A summary that keeps every mark of its text."""
    return " ".join(re.findall(r"#\d+", request.messages[0].text)) or "Nothing."


async def summarised(ai, run, **inputs):
    """The summary, and the memos on the way."""
    memos = []
    with pytest.raises(CallAgain) as first:
        await ai("ai.summarize", marks, **inputs)
    again = first.value
    while True:
        memos.append(again.memo)
        run.attempt.ctx.memo = again.memo
        try:
            return dict(await run.attempt.run(60))["summary"], memos
        except CallAgain as next_one:
            again = next_one


async def test_a_long_text_is_summarised_whole_and_in_order_with_a_small_memo(ai, run, model_server):
    text = "".join(f"#{number} " + "wäves and tides. " * 25 for number in range(70)) + " " * 3000 + "#70"
    summary, memos = await summarised(ai, run, text=text, part_size=500, style="haiku")

    assert summary.split() == [f"#{number}" for number in range(71)]
    assert max(len(memo["notes"]) for memo in memos) <= 16
    assert max(len(request.messages[0].text.encode()) for request in model_server.requests) <= 500
    assert ["haiku" in request.system for request in model_server.requests][-2:] == [False, True]


async def test_parts_shrink_until_they_fit_a_window_that_nobody_knew(ai, run, model_server):
    model_server.context_window = 500
    summary, _ = await summarised(ai, run, model="ollama/m", text="#1 " + "潮" * 2500 + " #2")

    assert (summary, sum(bool(request.refusal) for request in model_server.requests)) == ("#1 #2", 3)


async def test_a_short_text_takes_one_call_and_an_empty_one_none(ai, model_server):
    assert await ai("ai.summarize", "Brief.", text="Long.\n") == {"summary": "Brief."}
    assert (await ai("ai.summarize", text=" "), model_server.count) == ({"summary": ""}, 1)


def test_the_parts_of_a_summary_survive_a_crash_and_each_is_held(stack, ada, model_server):
    held = Held("Lost")
    model_server.script(*[Answer("Note", tokens=(100, 20))] * 2, held, Answer("Note", tokens=(100, 20)))
    ada.put("/credentials/openai", {"provider": "openai", "api_key": "sk-key", "base_url": model_server.url})
    nodes = "nodes: {s: {block: ai.summarize, with: {model: openai/gpt-4o, part_size: 500, text: $long}}}"
    started = ada.start(graph(nodes + "\noutputs: {summary: s.summary}", long="a" * 500 + "b" * 500 + "c" * 500))
    eventually(lambda: model_server.count == 3)
    stack.kill("server")
    held.release()

    assert ada.wait(started)["outputs"] == {"summary": "Note"}
    assert [request.messages[0].text[0] for request in model_server.requests] == [*"abccN"]
    assert [kind for kind, _ in ada.ledger()].count("hold") == 5
