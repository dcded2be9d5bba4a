from decimal import Decimal

import pytest

from perdure import BlockError, Credential, TryAgain
from perdure.blocks.network import Network
from tests.support.standin import Reply, completion, message

FIELDS = {"order": "string", "amount": {"type": "number", "description": "In euros."}}
SHAPE = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "amount": {"type": "number", "description": "In euros."}},
    "required": ["order", "amount"],
    "additionalProperties": False,
}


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
    with pytest.raises(BlockError, match="cannot be applied"):
        await ask("ai.extract", "openai/m", completion("1"), schema={"$ref": standin.on("/schema", {})})

    assert standin.calls("/schema") == []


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
