"""Encrypted histories, on the real stack."""

import asyncio
import base64
import json
import secrets
import subprocess
import zlib

import httpx2
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.json_format import MessageToDict, ParseDict
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from perdure.errors import Unavailable
from perdure.local.home import Home
from perdure.settings import VaultAccess
from perdure.store import history_keys
from perdure.store.vault_session import VaultSession
from tests.support.browser import PASSWORD, chromium
from tests.support.stack import eventually, graph, perdure, unique
from tests.support.standin import Held, Reply

ECHO = graph("inputs: {it: string}\nnodes: {a: {block: flow.value, from: {value: inputs.it}}}\noutputs: {it: a.value}")
WAIT = graph("nodes: {wait: {block: flow.wait, with: {signal: go}}}\noutputs: {got: wait.payload}")
ASK = graph("nodes: {ask: {block: human.approve}}")


def switch(stack, value):
    stack.env["PERDURE_ENCRYPT_HISTORY"] = value
    try:
        stack.up()
    finally:
        del stack.env["PERDURE_ENCRYPT_HISTORY"]


@pytest.fixture(scope="module")
def began_plain(shared_stack):
    """A run that has waited since before encryption was switched on, and its user."""
    shared_stack.up()
    user = shared_stack.user()
    run = user.start(WAIT)
    user.waiting(run, "signal")
    yield user, run
    user.close()
    switch(shared_stack, "")


@pytest.fixture(autouse=True)
def encrypted(shared_stack, began_plain):
    switch(shared_stack, "1")


def marker():
    return secrets.token_hex(8)


def raw(stack, run):
    return b"".join(event.SerializeToString() for history in stack.histories(run) for event in history.events)


def payloads(part):
    """Every payload in a history's JSON, except search attributes and the SDK's own notes on a local activity."""
    if isinstance(part, dict) and "encoding" in part.get("metadata", {}):
        return [part]
    if isinstance(part, dict):
        part = [value for name, value in part.items() if name not in ("searchAttributes", "data")]
    return [found for item in part for found in payloads(item)] if isinstance(part, list) else []


def stored(stack, run):
    return payloads(stack.histories(run)[0].to_json_dict())


def metadata(payload, name):
    return base64.b64decode(payload["metadata"][name]).decode()


def codec(user, action, items):
    return user.post(f"/codec/{action}", {"payloads": items})["payloads"]


def text(items):
    return "".join(base64.b64decode(item["data"]).decode(errors="replace") for item in items)


def temporal(stack, user, *args):
    program = Home(stack.installation.home).programs() / "bin/temporal"
    options = [f"--address={stack.status.temporal_address}", f"--codec-endpoint={stack.status.url}/api/v1/codec"]
    command = [program, "workflow", *args, *options, f"--codec-auth=Bearer {user.key}"]
    env = {"HOME": str(stack.installation.home)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=True).stdout


def test_no_value_is_in_the_history_and_temporals_cli_shows_them_to_members_only(stack, ada, standin):
    given, answer, signalled, error, node = (f"m{marker()}" for _ in range(5))
    document = graph(
        f"""
        inputs: {{it: string}}
        nodes:
          {node}: {{block: http.request, with: {{method: POST, url: $url}}, from: {{body: inputs.it}}}}
          wait: {{block: flow.wait, with: {{signal: go}}, after: {node}}}
          broken: {{block: http.request, with: {{url: $broken}}, after: wait.payload}}
        outputs: {{answer: {node}.body}}
        """,
        url=standin.on("/ok", answer),
        broken=standin.on("/broken", Reply(400, error)),
    )
    failed = ada.start(document, {"it": given})
    ada.waiting(failed, "signal")
    ada.act(failed, "signals/go", signalled)
    completed = ada.run(ECHO, {"it": given})

    assert error in ada.ended(failed)["errors"][0]["message"]
    assert completed["outputs"] == {"it": given}
    markers, history = [given, answer, signalled, error, node], raw(stack, failed) + raw(stack, completed)
    assert [word for word in [*markers, "worker.py"] if word.encode() in history] == []
    assert {metadata(payload, "encoding") for payload in stored(stack, failed)} == {"binary/perdure-aes-gcm"}
    assert len({metadata(payload, "perdure-key") for payload in stored(stack, failed)}) == 1

    show = ("show", f"--workflow-id={failed['id']}", "--detailed")
    ours, theirs = temporal(stack, ada.member("vera", "viewer"), *show), temporal(stack, stack.user(), *show)
    assert [word for word in markers if word not in ours] == []
    assert [word for word in markers if word in theirs] == []


def test_the_endpoint_opens_only_what_is_whole_and_the_callers(stack, ada):
    word, eve = marker(), stack.user()
    ours, hers = stored(stack, ada.run(ECHO, {"it": word}))[0], stored(stack, eve.run(ECHO, {"it": "x"}))[0]
    data = base64.b64decode(ours["data"])

    def changed(**fields):
        return ours | {"metadata": ours["metadata"] | {f"perdure-{name}": value for name, value in fields.items()}}

    tampered = [
        ours | {"data": base64.b64encode(data[:-1] + bytes([data[-1] ^ 1])).decode()},
        ours | {"data": "AAAA"},
        changed(key=base64.b64encode(b"vault:v1:" + base64.b64encode(bytes(60))).decode()),
        changed(key=""),
        changed(owner="/w=="),
    ]
    relabelled = [ours, changed(owner=hers["metadata"]["perdure-owner"])]

    *rest, opened = codec(ada, "decode", [*tampered, ours])
    assert (rest, word in text([opened])) == (tampered, True)
    assert codec(eve, "decode", relabelled) == relabelled
    assert ada.raw("POST", "/codec/decode", {"Authorization": ""}, json={"payloads": [ours]}).status_code == 401
    assert ada.raw("POST", "/codec/decode", json={"payloads": [{"data": "*"}]}).status_code == 422


def test_the_stored_format_opens_with_vault_and_aes_gcm_alone(stack, ada, root):
    run = ada.run(ECHO, {"it": "known"})
    payload = ParseDict(stored(stack, run)[0], Payload())

    unwrapped = root.secrets.transit.decrypt_data("perdure-history", payload.metadata["perdure-key"].decode())
    cipher = AESGCM(base64.b64decode(unwrapped["data"]["plaintext"]))
    inner = Payload.FromString(cipher.decrypt(payload.data[:12], payload.data[12:], f"run/{run['id']}".encode()))

    assert (inner.metadata["encoding"], b'"known"' in inner.data) == (b"json/plain", True)


def test_the_endpoint_inflates_compressed_payloads_up_to_a_limit(ada):
    small, bomb = (
        MessageToDict(Payload(metadata={"encoding": b"json/zlib"}, data=zlib.compress(data, 1)))
        for data in (b'"small"', bytes(100_000_001))
    )

    plain, encrypted, kept = codec(ada, "decode", [small, *codec(ada, "encode", [small]), bomb])

    assert (plain, kept) == (encrypted, bomb)
    assert (metadata(plain, "encoding"), text([plain])) == ("json/plain", '"small"')


def test_a_decision_from_temporal_is_encrypted_and_one_encrypted_by_a_stranger_is_dropped(stack, ada):
    run, comment = ada.run(ASK), marker()
    rejection = MessageToDict(Payload(metadata={"encoding": b"json/plain"}, data=b'{"approve": false}'))
    stack.signal(run, "decision", RawValue(ParseDict(codec(stack.user(), "encode", [rejection])[0], Payload())))

    body = json.dumps({"approve": True, "comment": comment})
    temporal(stack, ada, "signal", f"--workflow-id={run['id']}", "--name=decision", f"--input={body}")

    assert ada.ended(run)["status"] == "completed"
    assert comment in str(ada.approvals(run, "approved"))
    assert comment.encode() not in raw(stack, run)
    assert '"approve":false' not in text(codec(ada, "decode", stored(stack, run)))


def test_the_local_ui_is_pointed_at_the_endpoint(stack):
    settings = httpx2.get(f"{stack.status.temporal_ui}/api/v1/settings", trust_env=False).json()

    assert settings["Codec"]["Endpoint"] == f"{stack.status.url}/api/v1/codec"


def test_after_a_rotation_new_payloads_use_the_new_version_and_doctor_replays_the_old(stack, ada, root):
    waiting = ada.start(WAIT)
    ada.waiting(waiting, "signal")
    old = root.secrets.transit.read_key("perdure-history")["data"]["latest_version"]
    servers = stack.installation.server_env()

    refused = perdure("rotate-history-key", env=stack.env | servers | {"VAULT_TOKEN": servers["PERDURE_VAULT_TOKEN"]})
    rotated = ada.cli("rotate-history-key")
    doctor = ada.cli("doctor")

    assert (refused.returncode, "Vault refuses VAULT_TOKEN" in refused.stderr) == (1, True)
    assert f"version {old + 1}" in rotated.stderr
    assert f"encrypted with version {old + 1}" in doctor.stdout
    assert waiting["id"] not in doctor.stdout
    assert "live runs that replay on this build" in doctor.stdout
    eventually(lambda: f":v{old + 1}:" in metadata(codec(ada, "encode", [{}])[0], "perdure-key"))
    ada.act(waiting, "signals/go", 1)
    assert ada.ended(waiting)["outputs"] == {"got": 1}
    assert {metadata(p, "perdure-key").split(":")[1] for p in stored(stack, waiting)} == {f"v{old}", f"v{old + 1}"}


async def test_a_data_key_outlasts_an_outage_but_not_its_limits(stack, root, monkeypatch):
    monkeypatch.setattr(history_keys, "MAX_USES", 3)
    monkeypatch.setattr(history_keys, "RECHECK_SECONDS", 0)
    token = root.auth.token.create(policies=["perdure"], ttl="1m")["auth"]["client_token"]
    session = VaultSession(VaultAccess.from_env({"PERDURE_VAULT_URL": root.url, "PERDURE_VAULT_TOKEN": token}))
    keys = history_keys.HistoryKeys(session)

    taken = [key.wrapped for key in await asyncio.gather(*(keys.take() for _ in range(10)))]
    assert max(map(taken.count, taken)) <= 3
    (await keys.take()).made -= history_keys.MAX_SECONDS
    fresh = await keys.take()
    assert fresh.uses == 1

    root.auth.token.revoke(token)
    assert [await keys.take(), await keys.take()] == [fresh, fresh]
    with pytest.raises(Unavailable):
        await keys.take()
    await session.close()


def test_an_outage_is_still_named_although_failures_are_encrypted(stack, ada, root, standin):
    ada.put("/credentials/shop", {"provider": "http", "api_key": "shop-key", "hosts": ["127.0.0.1"]})
    document = graph("nodes: {a: {block: http.request, credential: shop, with: {url: $url}}}", url=standin.on("/", 1))
    policy = root.sys.read_acl_policy("perdure")["data"]["policy"]
    root.sys.create_or_update_acl_policy("perdure", policy.replace("secret/data", "nothing"))
    try:
        run = ada.start(document)
        assert "Grant the policy" in ada.waiting(run, "worker")["detail"]
    finally:
        root.sys.create_or_update_acl_policy("perdure", policy)

    assert ada.ended(run)["status"] == "completed"


def test_a_new_process_and_a_sealed_vault_make_runs_wait_and_lose_nothing(stack, ada, root, standin):
    held = Held("paid")
    yaml = "nodes: {a: {block: http.request, with: {url: $url}, retry: {attempts: 2, delay: 0.1s}}}\noutputs: {got: a.body}"
    running, signalled, proposed = ada.start(graph(yaml, url=standin.on("/", held))), ada.start(WAIT), ada.run(ASK)
    ada.waiting(signalled, "signal")
    eventually(standin.calls)

    with stack.replaced_server(meanwhile=root.sys.seal):
        held.release()
        new = ada.start(ECHO, {"it": "new"})
        ada.act(signalled, "signals/go", "late")
        stack.signal(proposed, "decision", {"approve": True})
        runs = (new, signalled, proposed, running)
        assert {ada.waiting(run, "worker")["detail"] for run in runs} == {"Vault is sealed."}
    ended = [ada.ended(run) for run in runs]

    assert [run["outputs"] for run in ended] == [{"it": "new"}, {"got": "late"}, {}, {"got": "paid"}]
    assert {run["status"] for run in ended} == {"completed"}


def test_a_waiting_run_goes_on_when_encryption_is_switched_on(stack, began_plain):
    (user, run), word = began_plain, marker()

    user.act(run, "signals/go", word)

    assert user.ended(run)["outputs"] == {"got": word}
    assert metadata(stored(stack, run)[0], "encoding") == "json/plain"
    assert word.encode() not in raw(stack, run)


def test_a_waiting_run_goes_on_when_encryption_is_switched_off(stack, ada):
    run, word = ada.start(WAIT), marker()
    ada.waiting(run, "signal")

    switch(stack, "")
    ada.act(run, "signals/go", word)

    assert ada.ended(run)["outputs"] == {"got": word}
    assert metadata(stored(stack, run)[0], "encoding") == "binary/perdure-aes-gcm"
    assert word.encode() in raw(stack, run)
    assert {metadata(p, "encoding") for p in codec(ada, "decode", stored(stack, run))} == {"json/plain"}


def test_in_chromium_temporals_ui_shows_a_runs_values_to_a_member_alone(stack, ada):
    run = ada.run(ECHO, {"it": (secret := marker())})
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        page.goto(run["temporal_url"])
        page.get_by_test_id("data-encoder-status-error").click()
        assert secret not in page.content()
        page.get_by_text("Use my browser setting").click()
        page.get_by_role("dialog").get_by_role("textbox").fill(f"{ada.url}/api/v1/codec")
        page.get_by_text("Include cross-origin credentials").click()
        page.get_by_role("button", name="Apply").click()
        page.goto(ada.post("/invitations", {"name": unique("bo"), "role": "viewer"})["url"])
        page.get_by_label("New password").fill(PASSWORD)
        page.get_by_role("button", name="Join").click()
        page.get_by_role("button", name="Sign out").wait_for()
        page.goto(run["temporal_url"])
        page.get_by_text(secret).first.wait_for()

        assert secret in page.content()
