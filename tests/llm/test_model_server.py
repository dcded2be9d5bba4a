"""The scripted server itself: the official SDKs must understand it, and it must refuse what providers do."""

import re

import anthropic
import httpx2
import openai
import pytest

from perdure.testing import Answer, ModelServer
from tests.support.stack import ROOT

GO = {"role": "user", "content": "Go"}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "1"}]}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "forged"}
OPEN = {"name": "r", "strict": True, "schema": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def server():
    with ModelServer(api_key="key") as server:
        server.script(Answer("Let me look that up.", [("find", {"q": "tides"})], "I should search.", (10, 5)))
        yield server


def test_the_openai_sdk_assembles_its_streams(server):
    with openai.OpenAI(api_key="key", base_url=server.url) as client:
        with client.chat.completions.stream(model="m", messages=[GO], stream_options={"include_usage": True}) as stream:
            chat = stream.get_final_completion()
        with client.responses.stream(model="m", input="Go") as stream:
            response = stream.get_final_response()
        vector = client.embeddings.create(model="m", input="tides").data[0].embedding

    message = chat.choices[0].message
    assert message.content == response.output_text == "Let me look that up."
    assert message.tool_calls[0].function.arguments == response.output[2].arguments == '{"q": "tides"}'
    assert (chat.usage.total_tokens, response.usage.total_tokens, sum(vector)) == (15, 15, 1)


def test_the_anthropic_sdk_assembles_its_stream(server):
    client = anthropic.Anthropic(api_key="key", base_url=server.url)
    with client, client.messages.stream(model="m", max_tokens=9, messages=[GO]) as stream:
        message = stream.get_final_message()

    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.input) == ("I should search.", "Let me look that up.", {"q": "tides"})
    assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == ("tool_use", 10, 5)


@pytest.mark.parametrize(
    ("path", "body", "why"),
    [
        ("chat/completions", {"messages": [GO, CALL, GO]}, "not followed at once"),
        ("chat/completions", {"messages": [GO, {"role": "tool", "tool_call_id": "a", "content": ""}]}, "no such tool"),
        ("chat/completions", {"messages": [GO, {"role": "assistant"}]}, "needs content"),
        ("chat/completions", {"messages": [GO], "tools": [{"function": {"name": "a.b"}}]}, "Invalid tool name"),
        ("chat/completions", {"messages": [GO], "model": "o3", "temperature": 0}, "Unsupported parameter"),
        ("chat/completions", {"messages": [GO], "response_format": {"json_schema": OPEN}}, "additionalProperties"),
        ("chat/completions", {"messages": 5}, "not well formed"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "no such tool"),
        ("responses", {"input": [GO, {"type": "reasoning", "summary": []}, GO]}, "required following item"),
        ("responses", {"input": "Go", "stop": ["."]}, "Unknown parameter"),
        ("messages", {"messages": [{"role": "user", "content": ""}]}, "non-empty content"),
        ("messages", {"messages": [GO, {"role": "assistant", "content": [USE]}, GO, RESULT]}, "not followed at once"),
        ("messages", {"messages": [GO, {"role": "assistant", "content": [THINKING, USE]}, RESULT]}, "`signature`"),
        ("messages", {"messages": [GO, *[{"role": "assistant", "content": [USE]}, RESULT] * 2]}, "unique"),
        ("messages", {"messages": [GO], "thinking": {"type": "enabled", "budget_tokens": 2000}}, "budget_tokens"),
        ("embeddings", {"input": [""]}, "none of them empty"),
    ],
)
def test_it_refuses_what_providers_refuse(server, path, body, why):
    body = {"model": "m", **({"max_tokens": 9} if path == "messages" else {}), **body}
    response = post(server, path, body, {"x-api-key": "key"})

    assert (response.status_code, why in response.json()["error"]["message"]) == (400, True)
    assert why in server.requests[-1].refusal


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_it_needs_its_key(server, headers):
    assert post(server, "responses", {"model": "m", "input": "Go"}, headers).status_code == 401


def test_a_script_runs_in_order_and_its_last_reply_repeats():
    with ModelServer(api_key="", keep=False) as server:
        server.script("First", lambda request: request.messages[-1].text.upper())
        replies = [post(server, "chat/completions", {"model": "m", "messages": [GO]}, {}).json() for _ in range(3)]

    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["First", "GO", "GO"]
    assert (server.requests, server.count, server.busy_seconds > 0) == ([], 3, True)


def post(server, path, body, headers):
    return httpx2.post(f"{server.url}/v1/{path}", json=body, headers=headers, trust_env=False, verify=False)


def test_the_example_in_the_docs_works():
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[1], {})
