"""Against llama.cpp and a model of 135 million parameters: enough to test protocols, and not the quality of answers."""

import socket
import subprocess
import time
from contextlib import suppress

import httpx2
import pytest

from perdure import BlockError, Credential
from perdure.llm.exchange import Message, Tool
from tests.llm.conftest import Talk
from tests.real_model import fetch
from tests.support.agents import agent, transcript

pytestmark = pytest.mark.timeout(1800)  # The first run downloads 500 MB.

PROTOCOLS = {
    "chat": {"model": "compatible/smol"},
    "responses": {"model": "openai/smol", "api": "responses"},
    "messages": {"model": "anthropic/smol"},
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("get_weather", "Get the current weather in a city.", CITY)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program, weights = fetch.install()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log, url = tmp_path_factory.mktemp("llama") / "log", f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --ctx-size 2048 --threads 1 --parallel 1 --jinja".split()
    command = [program, "--model", weights, "--chat-template-file", fetch.HERE / "tools.jinja", *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 120
            while not ready(url):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success


def base_url(server, protocol):
    return server if protocol == "messages" else f"{server}/v1"


@pytest.fixture
def ask(run, server):
    async def call(block, protocol, **inputs):
        credential = Credential("local", "compatible", "no-key-is-needed", base_url(server, protocol))
        return await run(block, credential=credential, temperature=0.0, max_tokens=200, **PROTOCOLS[protocol], **inputs)

    return call


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_generate(ask, run, protocol, stream):
    result = await ask("ai.generate", protocol, prompt="What is the capital of France? Be brief.", stream=stream)

    assert "Paris" in result["text"]
    assert min(run.attempt.meter.tokens[side] for side in ("input_tokens", "output_tokens")) > 0


async def test_extract(ask):
    """llama.cpp enforces a schema only on Chat Completions."""
    fields = {"name": "string", "age": "integer"}
    result = await ask("ai.extract", "chat", prompt="Maria is 34 years old. Give her name and age.", fields=fields)

    assert result == {"data": {"name": "Maria", "age": 34}}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_tool_is_called_and_its_result_is_taken(run, server, protocol):
    talk, question = Talk(run, base_url(server, protocol)), "Call get_weather for Paris."
    options = {"temperature": 0, "max_tokens": 300, **PROTOCOLS[protocol]}
    reply = await talk(question, tools=[WEATHER], **options)

    assert (reply.calls[0].name, reply.calls[0].parsed) == ("get_weather", {"city": "Paris"})
    assert talk.meter.tokens["input_tokens"] <= talk.request(question, tools=[WEATHER]).most_usage().input_tokens
    results = [Message("tool", "Sunny, 21 degrees.", call_id=call.id) for call in reply.calls]
    after = await talk(question, reply, *results, "Is it sunny? Answer in one word.", **options)
    assert after.text == "".join(text for _, text in talk.shown) != ""


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_prompt_beyond_the_window_is_known_for_that(ask, protocol):
    with pytest.raises(BlockError) as failure:
        await ask("ai.generate", protocol, prompt="word " * 3000)

    assert failure.value.code == "context-too-long"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_reply_that_is_cut_off_is_no_answer(run, server, protocol):
    with pytest.raises(BlockError) as failure:
        await Talk(run, base_url(server, protocol))("Tell a long story.", max_tokens=16, **PROTOCOLS[protocol])

    assert failure.value.code == "cut-off"


def test_an_agent_calls_a_node_through_a_whole_run(ada, server):
    ada.put("/credentials/compatible", {"provider": "compatible", "base_url": base_url(server, "chat")})
    tool = """get_weather: {block: text.template, description: Get the current weather in a city.,
        with: {template: "It is sunny in {{ city }}."}, parameters: {values.city: string}}"""
    given = {"model": "compatible/smol", "prompt": "What is the weather in Paris? Use the tool.", "temperature": 0}
    run = ada.run(agent(tool, max_tokens=200, max_turns=2, **given))
    [result, *_] = [entry["content"] for entry in transcript(ada, run) if entry["kind"] == "result"]

    assert (result["failed"], result["text"].startswith("It is sunny in")) == (False, True)
    assert ada.steps(run, status="completed")[-1]["block"] in ("ai.turn", "ai.agent")  # It took the result.
