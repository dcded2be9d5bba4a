import base64
import json
from urllib.parse import quote

import hvac
import pytest

from tests.support.stack import eventually, graph, perdure
from tests.support.standin import Reply, StandIn, completion
from tests.support.terminal import at_terminal

FETCH = """
    nodes: {get: {block: http.request, credential: shop, with: {url: $url}, retry: {attempts: 1}}}
    outputs: {body: get.body}
"""
SECRET = "s3cr3t/of+the<shop>"
KINDS = {
    "api_key": ({"api_key": SECRET}, "authorization", f"Bearer {SECRET}"),
    "password": (
        {"username": "ada", "password": SECRET},
        "authorization",
        "Basic " + base64.b64encode(f"ada:{SECRET}".encode()).decode(),
    ),
    "headers": ({"headers": {"X-Api-Key": f"Token {SECRET}"}}, "x-api-key", f"Token {SECRET}"),
}


def store(user, secret=None, **terms):
    return user.put("/credentials/shop", {"provider": "http", "hosts": ["127.0.0.1"], **(secret or {}), **terms})


@pytest.mark.parametrize("kind", KINDS)
def test_a_secret_goes_to_its_hosts_alone_and_across_no_redirect(ada, standin, kind):
    secret, header, value = KINDS[kind]
    other = StandIn()
    store(ada, secret, hosts=[f"127.0.0.1:{standin.port}"])
    standin.on("/next", Reply(307, headers={"Location": other.on("/last", "done")}))
    followed = ada.run(graph(FETCH, url=standin.on("/first", Reply(302, headers={"Location": "/next"}))))
    elsewhere = ada.run(graph(FETCH, url=f"{other.url}/last"))
    disguised = graph(FETCH, url=f"{standin.url}/first")
    disguised["nodes"]["get"]["with"]["headers"] = {"host": "other.example"}
    assert ada.run(disguised)["errors"][0]["code"] == "credential-host"
    other.close()

    assert [call.headers.get(header) for call in standin.calls() + other.calls()] == [value, None, None]
    assert (followed["outputs"], elsewhere["errors"][0]["code"]) == ({"body": "done"}, "credential-host")


@pytest.mark.parametrize("kind", KINDS)
def test_an_echoed_secret_is_in_no_record_history_log_or_prompt(stack, ada, standin, kind):
    secret, header, _ = KINDS[kind]

    def echo(status):
        def reply(call):
            sent = call.headers[header]
            forms = [sent, SECRET, quote(SECRET), SECRET.upper(), base64.b64encode(f"x{SECRET}".encode()).decode()]
            return Reply(status, {SECRET: forms, "raw": json.dumps(call.headers)}, {"X-Echo": sent})

        return reply

    replies = [store(ada, secret), ada.get("/credentials")]
    ada.with_model(standin, completion("Noted."))
    document = """
        nodes:
          get: {block: http.request, credential: shop, with: {url: $good}}
          tell: {block: ai.generate, with: {model: openai/gpt-5-mini, prompt: "{{ it }}"}, from: {values.it: get.body}}
          fail: {block: http.request, credential: shop, with: {url: $bad}, after: tell, retry: {delay: 10ms}}
    """
    run = ada.run(graph(document, good=standin.on("/good", echo(200)), bad=standin.on("/bad", echo(500))))
    prompt = standin.calls("/v1/chat/completions")[0].body.decode()

    assert ("[secret]" in prompt, "[secret]" in run["errors"][0]["message"]) == (True, True)
    everything = str([stack.traces(ada), prompt, replies]).lower()
    assert not [part for part in ("s3cr3t", "sk-model-key", KINDS["password"][2][6:-4].lower()) if part in everything]


def test_s23_a_waiting_run_takes_the_rotated_secret_and_vault_keeps_only_that(stack, ada, standin):
    store(ada, api_key="the-old-secret")
    document = """
        nodes:
          before: {block: http.request, credential: shop, with: {url: $url}}
          ask: {block: human.approve, after: before}
          then: {block: http.request, credential: shop, with: {url: $url}, after: ask}
    """
    run = ada.run(graph(document, url=standin.on("/", {})))
    store(ada, api_key="the-new-secret\n")
    ada.decide(ada.pending(run)[0])
    ada.ended(run)

    assert [call.headers["authorization"] for call in standin.calls()] == [
        "Bearer the-old-secret",
        "Bearer the-new-secret",
    ]
    assert "-secret" not in stack.traces(ada).replace("client-secret", "")
    engine = hvac.Client(stack.status.vault_url, stack.installation.vault_root_token()).secrets.kv.v2
    [name] = engine.list_secrets(f"perdure/{ada.workspace}")["data"]["keys"]
    kept = engine.read_secret_version(f"perdure/{ada.workspace}/{name}", raise_on_deleted_version=True)
    assert kept["data"]["data"] == {"api_key": "the-new-secret"}


def test_a_users_own_credential_serves_only_their_runs_and_never_falls_back_midway(ada, standin):
    bo, cy = ada.member("bo", "editor"), ada.member("cy", "editor")
    store(ada, api_key="the-workspaces")
    store(bo, api_key="bos-own-key", scope="user")
    document = graph(FETCH, url=standin.on("/", {}))
    for user in (ada, bo, cy):
        user.run(document)

    assert [call.headers["authorization"][7:] for call in standin.calls()] == [
        "the-workspaces",
        "bos-own-key",
        "the-workspaces",
    ]
    assert [[c["scope"] for c in user.items("/credentials")] for user in (bo, cy)] == [
        ["workspace", "user"],
        ["workspace"],
    ]
    assert bo.raw("DELETE", "/credentials/shop").status_code == 403

    document["nodes"]["get"]["approval"] = True
    run = bo.run(document)
    ada.send("DELETE", "/members/bo")
    ada.decide(ada.pending(run)[0])
    assert (ada.ended(run)["errors"][0]["code"], len(standin.calls())) == ("missing-credential", 3)


def test_only_an_owners_base_url_may_be_private_and_no_tenants(stack, ada):
    private = StandIn("127.0.0.2")
    private.on("/v1/chat/completions", completion("Hello."))
    bo, terms = ada.member("bo", "editor"), {"provider": "ollama", "base_url": f"{private.url}/v1", "scope": "user"}
    document = graph("nodes: {say: {block: ai.generate, with: {model: ollama/x, prompt: Hi}}}")
    users = (bo, stack.user(tier="standard"), ada)
    for user in users:
        user.put("/credentials/ollama", terms)

    assert [user.run(document)["status"] for user in users] == ["failed", "failed", "completed"]
    assert len(private.calls()) == 1
    private.close()


def test_blocks_say_whether_they_are_usable(ada):
    def state(block):
        return next((found["usable"], found["command"]) for found in ada.items("/blocks") if found["id"] == block)

    assert [state("flow.if"), state("http.request")] == [(True, None)] * 2
    assert (state("acme.search"), state("ai.generate")[0]) == ((False, "perdure credential set websearch"), False)
    ada.put("/credentials/groq", {"provider": "groq", "api_key": "gsk-some-key"})
    assert (state("acme.search")[0], state("ai.generate")[0]) == (False, True)


def test_while_vault_is_sealed_a_step_waits_and_uses_no_attempt(stack, ada, standin):
    store(ada, api_key="the-shops-key")
    with stack.frozen("supervisor"):  # Or it would unseal Vault at once.
        hvac.Client(stack.status.vault_url, stack.installation.vault_root_token()).sys.seal()
        run = ada.start(graph(FETCH, url=standin.on("/", "ok")))
        eventually(lambda: "sealed" in str(ada.read(run)["waiting_for"]))
        refused = ada.raw("PUT", "/credentials/x", json={"provider": "openai", "api_key": "sk-some-key"})

    assert (refused.status_code, ada.ended(run)["outputs"], ada.steps(run)[0]["attempts"]) == (503, {"body": "ok"}, 1)


def test_the_command_line_reads_each_kind_from_standard_input(ada, standin):
    document = graph(FETCH, url=standin.on("/", {}))
    for options, given in ((["--username", "ada"], " pass word \r\n"), (["--header", "A", "--header", "B"], "1\n2\n")):
        assert ada.cli("credential", "set", "shop", "--host", "127.0.0.1", *options, input=given).returncode == 0
        ada.run(document)
    first, second = (call.headers for call in standin.calls())

    assert (base64.b64decode(first["authorization"][6:]), second["a"], second["b"]) == (b"ada: pass word ", "1", "2")
    refused = ada.cli("credential", "set", "shop", "--host", "a.test", "--header", "X-Key: sk-hidden")
    assert (refused.returncode, "sk-hidden" in refused.stderr) == (2, False)


def test_a_key_in_the_environment_is_offered_and_never_stored_unasked(ada, tmp_path):
    (path := tmp_path / "g.json").write_text(
        json.dumps(
            graph(
                "nodes: {ask: {block: human.approve}, say: {block: ai.generate, with: {model: openai/x, prompt: Hi}, after: ask}}"
            )
        )
    )
    env = ada.env | {"OPENAI_API_KEY": "sk-from-the-shell"}
    piped = perdure("run", path, env=env)

    assert (piped.returncode, list(ada.items("/credentials"))) == (2, [])
    assert 'printf %s "$OPENAI_API_KEY" | perdure credential set openai' in piped.stderr
    shown, _ = at_terminal(["run", path, "--detach"], env, [("[Y/n]: ", "y")])
    assert ([c["name"] for c in ada.items("/credentials")], len(list(ada.items("/runs")))) == (["openai"], 1)
    assert "sk-from-the-shell" not in shown + piped.stderr
