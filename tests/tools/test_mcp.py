import asyncio
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from mcp import types
from mcp.server import Server

from perdure import BlockError, Credential, TryAgain, Uncertain
from perdure.blocks.network import Network
from perdure.blocks.tools import mcp_client
from tests.support.authority import CLIENT, CLIENT_SECRET, Authority
from tests.support.stack import eventually, graph, unique
from tests.support.standin import Reply

SECRET = "s3cr3t-of-the-shop"
COMMAND = [sys.executable, str(Path(__file__).with_name("server.py"))]
PROGRAM = Credential("shop", "mcp", command=COMMAND, env={"SHOP_TOKEN": SECRET})
ADD = {"tool": "add", "arguments": {"a": 1, "b": 2}}


async def failure(attempt):
    with pytest.raises(BlockError) as raised:
        await attempt
    return raised.value


def alive(pids):
    found = []
    for pid in map(int, pids.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"legacy": True, "json_response": True}])
async def test_tools_are_listed_and_called(run, host, options):
    server = host(**options)

    add, refund, *_ = (await run("mcp.tools", url=server.url))["tools"]
    result = await run("mcp.call", url=server.url, **ADD)

    assert (add["name"], add["description"], add["input_schema"]["required"]) == (
        "add",
        "Adds two numbers.",
        ["a", "b"],
    )
    assert (add["read_only"], refund["read_only"]) == (True, False)
    assert (result["data"], "3" in result["text"], result["files"]) == ({"sum": 3}, True, [])
    assert run.attempt.effect == "once"  # Although the server calls the tool read-only and idempotent.
    assert len(server.sent("DELETE")) == 2 * bool(options)


async def test_an_argument_that_is_also_a_header_needs_no_second_call(run, host):
    server = host()

    assert (await run("mcp.call", url=server.url, tool="stock", arguments={"region": "eu"}))["text"] == "Plenty in eu."
    assert [headers["mcp-param-region"] for headers in server.sent("tools/call")] == ["eu"]


@pytest.mark.parametrize(("pages", "size", "fits"), [(3, 2, True), (10**9, 0, False), (3, 400, False)])
async def test_all_pages_are_read_within_bounds(run, host, monkeypatch, pages, size, fits):
    async def page(_, params):
        number = int(params.cursor or 0)
        tools = [types.Tool(name=f"t{number}-{i}", input_schema={"type": "object"}) for i in range(size)]
        return types.ListToolsResult(tools=tools, next_cursor=str(number + 1) if number + 1 < pages else None)

    monkeypatch.setattr(mcp_client, "MAX_PAGES", 5)
    listing = run("mcp.tools", url=host(Server("paged", on_list_tools=page)).url)

    if fits:
        assert [tool["name"] for tool in (await listing)["tools"]] == ["t0-0", "t0-1", "t1-0", "t1-1", "t2-0", "t2-1"]
    else:
        assert (await failure(listing)).code == "too-large"


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("method", "fault", "kind", "calls"),
    [
        ("*", (503, {}), TryAgain, 0),
        ("*", "hang", TryAgain, 0),
        ("*", (401, {}), BlockError, 0),
        ("tools/list", "drop", TryAgain, 0),
        ("tools/call", (429, {}), TryAgain, 1),
        ("tools/call", (403, {}), BlockError, 1),
        ("tools/call", (503, {}), Uncertain, 1),
        ("tools/call", (202, {}), Uncertain, 1),
        ("tools/call", "drop", Uncertain, 1),
    ],
)
async def test_a_failure_is_uncertain_only_once_the_call_is_out(
    run, host, monkeypatch, legacy, method, fault, kind, calls
):
    server = host(legacy=legacy)
    server.faults[method] = fault
    if fault == "hang":
        monkeypatch.setattr(mcp_client, "CONNECT_SECONDS", 0.2)

    error = await failure(run("mcp.call", url=server.url, **ADD))

    assert (type(error), len(server.sent("tools/call"))) == (kind, calls)
    assert run.attempt.may_have_acted == (kind is Uncertain)


@pytest.mark.parametrize(
    ("tool", "arguments", "kind", "words"),
    [
        ("refund", {"order": "7"}, BlockError, "There is no order 7."),
        ("add", {"a": "one"}, BlockError, "valid integer"),
        ("refnud", {}, BlockError, 'Did you mean "refund"?'),
        ("fault", {"code": types.INVALID_PARAMS}, BlockError, "Not today."),
        ("fault", {"code": types.HEADER_MISMATCH}, BlockError, "Not today."),
        ("fault", {"code": types.INTERNAL_ERROR}, Uncertain, "Not today."),
        ("bulk", {"size": 2_000_000}, Uncertain, "larger than 1 MB"),
    ],
)
async def test_what_a_tool_reports_is_no_unknown_outcome(run, host, monkeypatch, tool, arguments, kind, words):
    server = host()
    monkeypatch.setattr(mcp_client, "MAX_MESSAGE_BYTES", 1_000_000)

    error = await failure(run("mcp.call", url=server.url, tool=tool, arguments=arguments))

    assert (type(error), words in error.message) == (kind, True), error.message
    assert len(server.sent("tools/call")) == (tool != "refnud")


async def test_a_server_that_will_not_say_goodbye_costs_no_result(run, host, monkeypatch):
    monkeypatch.setattr("perdure.blocks.tools.mcp_http.GOODBYE_SECONDS", 0.1)
    server = host(legacy=True)
    server.faults["DELETE"] = "hang"

    assert (await run("mcp.call", url=server.url, **ADD))["data"] == {"sum": 3}


async def test_a_server_must_be_named_and_within_reach(run, host):
    server = host()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = await failure(run("mcp.call", url=f"http://127.0.0.1:{closed.getsockname()[1]}/mcp", **ADD))
    await run.network.close()
    run.network = Network()
    personal = Credential("shop", "mcp", base_url=server.url, trusted=False)
    refused = [await failure(run("mcp.tools", **how)) for how in ({"url": server.url}, {"credential": personal}, {})]

    assert (type(away), away.code) == (TryAgain, "connection-failed")
    assert ([error.code for error in refused], server.seen) == (["address-refused"] * 2 + ["invalid-input"], [])
    assert await run("mcp.tools", credential=Credential("shop", "mcp", base_url=server.url))
    assert "authorization" not in server.seen[0][1]


@pytest.mark.parametrize(
    ("secret", "header", "value"),
    [({"api_key": SECRET}, "authorization", f"Bearer {SECRET}"), ({"headers": {"X-Key": SECRET}}, "x-key", SECRET)],
)
async def test_a_secret_goes_to_its_own_server_alone(run, host, standin, secret, header, value):
    server = host()
    credential = Credential("shop", "mcp", base_url=server.url, **secret)
    result = await run("mcp.call", credential=credential, tool="whoami")
    elsewhere = await failure(run("mcp.tools", credential=credential, url=standin.url))
    moved = standin.on("/mcp", Reply(307, headers={"Location": "/next"}))
    redirected = await failure(run("mcp.call", credential=Credential("shop", "mcp", base_url=moved, **secret), **ADD))

    assert {headers[header] for _, headers in server.seen} == {value}
    assert (SECRET in str(result), "[secret]" in result["data"][header]) == (False, True)
    assert (elsewhere.code, redirected.code, type(redirected)) == ("credential-host", "redirected", BlockError)
    assert [call.path for call in standin.calls()] == ["/mcp"]


async def test_without_a_credential_a_redirect_within_the_server_is_followed(run, host):
    server = host()

    assert (await run("mcp.call", url=server.url + "/", **ADD))["data"] == {"sum": 3}


async def test_binary_content_becomes_files(run, host):
    credential = Credential("shop", "mcp", SECRET, host().url)

    result = await run("mcp.call", credential=credential, tool="label", arguments={"note": f"For {SECRET}"})

    assert result["text"] == "Printed."
    assert {file["name"]: run.files[file["file"]] for file in result["files"]} == {
        "label.png": b"\x89PNG\xff",
        "2-label.png": b"\x89PNG\xff",
        "7.pdf": b"For [secret]",
    }


async def test_a_program_that_fails_says_why_without_its_secret(run, capfd):
    missing = await failure(run("mcp.call", credential=Credential("shop", "mcp", command=["/no/such/server"]), **ADD))
    crashed = await failure(run("mcp.call", credential=PROGRAM, tool="crash"))

    assert (type(missing), "/no/such/server cannot be run" in missing.message) == (TryAgain, True)
    assert (type(crashed), crashed.message.endswith("Bad token [secret]")) == (Uncertain, True)
    assert SECRET not in str(capfd.readouterr())


@pytest.mark.parametrize("cancel", [False, True])
async def test_no_process_outlives_its_step(run, tmp_path, cancel):
    pids = tmp_path / "pids"
    arguments = {"pids": str(pids), "seconds": 60 * cancel}
    step = asyncio.create_task(run("mcp.call", credential=PROGRAM, tool="linger", arguments=arguments))
    if cancel:
        await asyncio.to_thread(eventually, lambda: pids.exists() and len(alive(pids)) == 2)
        step.cancel()
    await asyncio.wait([step])

    assert (step.cancelled(), run.attempt.may_have_acted, alive(pids)) == (cancel, True, [])


def test_only_an_operator_decides_what_runs(stack, ada):
    name, body = unique("shop"), {"provider": "mcp", "command": COMMAND}
    path, remote = f"/credentials/{name}", {"provider": "mcp", "base_url": "https://shop.example/mcp"}
    with closing(stack.operator()) as operator:
        editor, narrow = operator.member(unique("ed"), "editor"), operator.with_key(scopes=["credentials"])
        assert operator.put(path, body)["kind"] == "command"
        refused = [user.raw("PUT", path, json=body | {"scope": "user"}) for user in (ada, editor, narrow)]
        refused += [narrow.raw("PUT", path, json=remote), narrow.raw("DELETE", path)]
        changes = [{"provider": "http", "hosts": ["shop.example"]}, remote, {"command": "x y"}, {"env": {"A=": SECRET}}]
        invalid = [operator.raw("PUT", path, json=body | change) for change in changes]
        operator.send("DELETE", path)
    supplied = ada.raw("POST", "/graphs", json=graph("nodes: {t: {block: mcp.tools, with: {command: [sh]}}}"))

    assert [reply.status_code for reply in refused] == [403] * 5
    assert [reply.status_code for reply in [*invalid, supplied]] == [422] * 5
    assert SECRET not in str([reply.text for reply in invalid])


def test_a_run_uses_a_program_which_ends_with_its_worker(stack, tmp_path):
    name, pids = unique("shop"), tmp_path / "pids"
    document = """
        nodes:
          env: {block: mcp.call, credential: $name, with: {tool: environment}}
          slow: {block: mcp.call, credential: $name, with: {tool: linger, arguments: {pids: $pids, seconds: 60}}, after: env}
        outputs: {env: env.data}
    """
    with closing(stack.operator()) as operator:
        stored = operator.cli(
            "credential", "set", name, "--command", " ".join(COMMAND), "--env", "SHOP_TOKEN", input=SECRET
        )
        assert stored.returncode == 0, stored.stderr
        run = operator.start(graph(document, name=name, pids=str(pids)) | {"name": name})
        eventually(lambda: pids.exists() and len(alive(pids)) == 2)
        stack.kill("server")
        eventually(lambda: not alive(pids), 20)
        env = operator.get(f"/runs/{run['id']}/steps", node="env")["items"][0]["outputs"]["data"]
        operator.act(run, "cancel")
        operator.send("DELETE", f"/credentials/{name}")

    assert env["SHOP_TOKEN"] == "[secret]"
    assert set(env) <= {"SHOP_TOKEN", "HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}
    assert not any(b"Signed in with" in log.read_bytes() for log in stack.installation.home.rglob("*.log"))


def test_a_run_retries_only_what_is_safe(ada, host):
    server = host()
    ada.put("/credentials/shop", {"provider": "mcp", "base_url": server.url, "api_key": SECRET})
    document = """
        nodes:
          add: {block: mcp.call, credential: shop, with: {tool: add, arguments: {a: 1, b: 2}, idempotent: $safe}, retry: {delay: 10ms}}
        outputs: {sum: add.data.sum}
    """
    server.faults = {"tools/list": [(503, {})], "tools/call": ["drop"]}
    once = ada.run(graph(document, safe=False))
    assert ([wait["reason"] for wait in once["waiting_for"]], len(server.sent("tools/call"))) == (
        ["outcome_unknown"],
        1,
    )
    assert ada.steps(once)[0]["attempts"] == 2

    server.faults = {"tools/call": ["drop"]}
    assert ada.run(graph(document, safe=True))["outputs"] == {"sum": 3}

    failed = ada.run(
        graph("nodes: {r: {block: mcp.call, with: {url: $url, tool: refund, arguments: {order: x}}}}", url=server.url)
    )
    assert (failed["status"], failed["errors"][0]["code"], ada.steps(failed)[0]["attempts"]) == (
        "failed",
        "tool-error",
        1,
    )


def test_a_refused_oauth_token_is_refreshed(ada, host):
    server = host()
    server.faults["tools/call"] = [(401, {})]
    with closing(Authority()) as service:
        service.refresh_token = "the-first-refresh-token"
        urls = {"authorize_url": f"{service.url}/authorize", "token_url": f"{service.url}/token"}
        oauth = {"client_id": CLIENT, "client_secret": CLIENT_SECRET, "refresh_token": service.refresh_token, **urls}
        ada.put("/credentials/shop", {"provider": "mcp", "base_url": server.url, "oauth": oauth})
        run = ada.run(
            graph("nodes: {me: {block: mcp.call, credential: shop, with: {tool: whoami}, retry: {delay: 10ms}}}")
        )

    assert run["status"] == "completed"
    assert [sent["authorization"] for sent in server.sent("tools/call")] == [f"Bearer {t}" for t in service.issued[::2]]
    assert service.grants == ["refresh_token"] * 2
