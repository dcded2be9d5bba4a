from decimal import Decimal

import pytest

from perdure import BlockError, Credential
from perdure.blocks import models
from perdure.llm.exchange import Image, Message, Request, Usage
from perdure.llm.prices import Limits, Price, cost, limits, most_cost
from perdure.testing import Answer
from tests.support.stack import graph

ASK = "nodes: {ask: {block: ai.generate, retry: {delay: 10ms}}}\noutputs: {text: ask.text}"


def asking(model, **constants):
    document = graph(ASK)
    document["nodes"]["ask"]["with"] = {"model": model, "prompt": "Go", **constants}
    return document


def test_s29_a_parameter_is_unsent_if_unset_and_refused_before_the_run_and_a_400_is_not_retried(ada, model_server):
    model_server.unsupported["brand-new"] = ["temperature"]
    ada.put("/credentials/openai", {"provider": "openai", "api_key": "sk-key", "base_url": model_server.url})

    unset = ada.run(asking("openai/o3"))
    known = ada.raw("POST", "/graphs", json=asking("openai/o3", temperature=0.2))
    unknown = ada.run(asking("openai/brand-new", temperature=0.2))

    [problem] = known.json()["problems"]
    assert unset["outputs"] == {"text": "OK"}
    assert (known.status_code, problem["path"]) == (422, "nodes.ask.with.temperature")
    assert problem["message"] == "openai/o3 does not take temperature."
    assert [(error["code"], "'temperature'" in error["message"]) for error in unknown["errors"]] == [("http-400", True)]
    assert ["temperature" in request.body for request in model_server.requests] == [False, True]


def test_an_owner_sets_limits_beside_a_price_and_they_hold(ada, model_server):
    ada.put("/credentials/ollama", {"provider": "ollama", "base_url": model_server.url})
    assert ada.cli("models", "ollama/small", "--context-window", 8000, "--max-output", 900).returncode == 0
    ada.put("/prices", {"model": "ollama/small", "input": 1, "output": 2, "cache_read": 0.5})
    ada.run(asking("ollama/small"))

    [small] = ada.items("/models", search="ollama/")
    listed = {model["model"]: model for model in ada.items("/models")}
    assert [small[key] for key in ("context_window", "max_output", "input", "cache_read")] == [8000, 900, 1, 0.5]
    assert model_server.requests[0].body["max_tokens"] == 900
    assert (listed["openai/gpt-5-mini"]["input"], listed["openai/gpt-5-mini"]["parameters"]) == (
        0.25,
        ["reasoning", "images"],
    )


@pytest.fixture
def generate(run, model_server):
    credential = Credential("c", "p", "model-key", model_server.url)
    return lambda model, **inputs: run("ai.generate", credential=credential, model=model, prompt="Go", **inputs)


@pytest.mark.parametrize(
    ("model", "inputs", "why"),
    [
        ("openai/gpt-5-mini-2025-08-07", {"top_p": 0.5}, "does not take top_p"),
        ("openai/gpt-4o", {"reasoning": "low"}, "does not take reasoning"),
        ("openai/gpt-4o", {"max_tokens": 20_000}, "at most 16,384"),
        ("openai/gpt-4o", {"temperature": 0, "fallback": ["anthropic/claude-opus-5-6"]}, "opus-5-6 does not take"),
        ("openai/gpt-4o", {"stop": ["."], "api": "responses"}, "no stop sequences"),
        ("openai/o3", {"reasoning": "none"}, 'the reasoning "none"'),
        ("openai/o3-mini", {"images": ["https://example.com/a.png"]}, "does not take images"),
        ("anthropic/claude-haiku-4-5", {"reasoning": "low", "temperature": 0.5}, "while it reasons"),
        ("anthropic/claude-haiku-4-5", {"reasoning": "low", "max_tokens": 1024}, "over 1,024 tokens"),
        ("anthropic/claude-haiku-4-5", {"temperature": 1.5}, "at most 1"),
    ],
)
async def test_what_a_model_would_refuse_is_never_sent(generate, model_server, model, inputs, why):
    with pytest.raises(BlockError, match=why):
        await generate(model, **inputs)

    assert model_server.count == 0


async def test_an_unknown_model_gets_all_that_is_set(generate, model_server):
    await generate("compatible/new", temperature=0, top_p=0.5, stop=["."], reasoning="max", max_tokens=900_000)

    sent = {"temperature": 0, "top_p": 0.5, "stop": ["."], "reasoning_effort": "max", "max_tokens": 900_000}
    assert model_server.requests[0].body.items() >= sent.items()


async def test_only_a_default_max_tokens_is_lowered_to_fit(talk):
    async def sent(prompt="Go", **inputs):
        args = models.ModelInput(model="ollama/small", **inputs)
        return (await args.request(talk.context(), [Message("user", prompt)])).max_tokens

    talk.price = Price(Decimal(0), Decimal(0), context_window=4000, max_output=3900)
    assert [await sent(), await sent("x" * 9000), await sent("x" * 9000, max_tokens=3000)] == [3790, 1000, 3000]
    with pytest.raises(BlockError, match="at most 3,900"):
        await sent(max_tokens=4096)


def test_limits_come_from_the_owner_then_the_lists():
    own = Price(Decimal(1), Decimal(1), context_window=50_000)

    assert limits("anthropic/claude-haiku-4-5-20251001", None) == Limits(200_000, 64_000)
    assert limits("anthropic/claude-haiku-4-5", own) == Limits(50_000, 64_000)
    assert limits("compatible/claude-haiku-4-5", None) == Limits(None, None)


@pytest.mark.parametrize(
    ("own", "credits"),
    [(None, "0.0985"), (Price(*map(Decimal, (2, 4))), "0.24"), (Price(*map(Decimal, (2, 4, 1, 3))), "0.19")],
)
async def test_the_cache_is_charged_at_its_own_prices(talk, model_server, own, credits):
    talk.protocol, talk.price = "messages", own
    model_server.script(Answer("Hi", tokens=(1000, 100), cached=(600, 100)))
    await talk(cache=True)

    assert talk.meter.charged == Decimal(credits)


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4-5", "anthropic/claude-haiku-5-5", "openai/gpt-6-sol"])
@pytest.mark.parametrize("length", [1000, 300_000])
def test_the_hold_covers_writing_everything_to_the_cache_at_any_tier(model, length):
    request = Request(model, [Message("user", "x" * length)], cache=True)
    written, plain = (cost(model, Usage(length + 200, 4096, 0, cached), None) for cached in (length + 200, 0))

    assert most_cost(request, None) >= written > plain


def test_the_hold_covers_the_dearest_image():
    request = Request("openai/gpt-4o-mini", [Message("user", "", [Image("image/png", b"")])], max_tokens=1)

    assert most_cost(request, None) >= cost(request.model, Usage(2833 + 8 * 5667, 1), None)
