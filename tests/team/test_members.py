import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.stack import eventually, graph

ASK = graph("nodes: {ask: {block: human.approve}}")
KEY = {"provider": "openai", "api_key": "sk-some-key"}


def allowed(user, approval):
    requests = {
        "read": ("GET", "/runs", None),
        "approve": ("POST", f"/approvals/{approval['id']}/decision", {"approve": True}),
        "run": ("POST", "/runs", {"graph": "test"}),
        "graphs": ("POST", "/graphs", ASK),
        "credentials": ("PUT", "/credentials/mine", KEY | {"scope": "user"}),
        "keys": ("POST", "/keys", {"name": "more"}),
        "credits": ("POST", "/credits/grants", {"credits": 1}),
        "members": ("POST", "/members", {"name": "cy", "role": "viewer"}),
    }
    statuses = {
        scope: user.raw(method, path, json=body).status_code for scope, (method, path, body) in requests.items()
    }
    assert set(statuses.values()) <= {200, 403, 409}
    found = [scope for scope, status in statuses.items() if status != 403]
    assert found == user.get("/me")["scopes"]
    return found


def test_a_key_does_what_both_its_role_and_its_scopes_allow(ada):
    [approval] = ada.pending(ada.run(ASK))
    everything = allowed(ada, approval)

    assert len(everything) == 8
    for role, count in {"viewer": 1, "approver": 2, "editor": 6}.items():
        assert allowed(ada.member(role, role), approval) == everything[:count]
    for scope in everything:
        assert allowed(ada.with_key(scopes=[scope]), approval) == [scope]


def test_a_change_of_role_holds_at_once_for_keys_made_before(ada):
    key = ada.member("bo", "owner").with_key(scopes=["read", "members"])
    ada.send("PATCH", "/members/bo", {"role": "viewer"})

    assert (key.get("/me")["scopes"], key.raw("GET", "/audit").status_code) == (["read"], 403)


def test_a_key_cannot_make_one_that_does_more_or_lasts_longer(ada):
    narrow = ada.with_key(scopes=["read", "keys"], expires_in="1h")
    child = narrow.post("/keys", {"name": "child"})

    for terms in ({"scopes": ["run"]}, {"expires_in": "2h"}):
        assert narrow.raw("POST", "/keys", json={"name": "more", **terms}).status_code == 403
    [parent] = [key for key in ada.items("/keys") if key["id"] == narrow.key_id]
    assert (child["scopes"], child["expires_at"]) == (["keys", "read"], parent["expires_at"])


def test_a_key_is_stored_hashed_and_ends_by_expiry_revocation_or_its_users_removal(stack, ada):
    brief, revoked, bo = ada.with_key(expires_in="500ms"), ada.with_key(), ada.member("bo")
    kept = str([stack.sql("SELECT * FROM api_keys"), ada.get("/keys"), ada.get("/audit")])
    assert not [user for user in (brief, revoked, bo) if user.key[3:-4] in kept]
    ada.send("DELETE", f"/keys/{revoked.key_id}")
    ada.send("DELETE", "/members/bo")

    eventually(lambda: "expired at" in brief.raw("GET", "/runs").text)
    assert "was revoked at" in revoked.raw("GET", "/runs").json()["message"]
    assert [user.raw("GET", "/runs").status_code for user in (brief, revoked, bo)] == [401] * 3


def test_an_editor_sees_and_revokes_only_their_own_keys(ada):
    bo, adas = ada.member("bo", "editor"), ada.with_key()

    assert {key["user"] for key in bo.items("/keys")} == {"bo"}
    assert bo.raw("DELETE", f"/keys/{adas.key_id}").status_code == 404


def test_revoking_a_key_ends_its_open_streams(ada):
    run, watcher = ada.run(ASK), ada.with_key()
    url = f"{ada.url.replace('http', 'ws')}/api/v1/runs/{run['id']}/events?after={len(ada.log(run))}"
    with connect(url, additional_headers={"Authorization": f"Bearer {watcher.key}"}, proxy=None) as socket:
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(watcher.raw, "GET", f"/runs/{run['id']}/events")
            ada.send("DELETE", f"/keys/{watcher.key_id}")
            stream.result(60)
        with pytest.raises(ConnectionClosed):
            socket.recv(60)


def test_two_owners_cannot_remove_each_other(stack):
    for _ in range(5):
        bo = (ada := stack.user()).member("bo", "owner")
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda user, other: user.raw("DELETE", f"/members/{other}"), (ada, bo), ("bo", "ada"))

            assert [reply.status_code for reply in replies].count(204) == 1


def test_the_audit_log_has_changes_uses_and_decisions_and_cannot_be_altered(stack, ada, standin):
    bo = ada.member("bo")
    ada.put("/credentials/shop", {"provider": "http", "api_key": "sk-shop-key", "hosts": ["127.0.0.1"]})
    run = ada.run(
        graph(
            """
        nodes:
          ask: {block: human.approve, with: {data: {amount: 50}, editable: true}}
          pay: {block: http.request, credential: shop, with: {url: $url}, after: ask.approved}
    """,
            url=standin.on("/pay", {}),
        )
    )
    approval = bo.decide(ada.pending(run)[0], data={"amount": 40})
    ada.ended(run)
    ada.send("DELETE", "/credentials/shop")

    assert ada.audit()[2:] == [
        ("ada", "member.added", "bo"),
        ("ada", "credential.added", "shop"),
        ("ada", "graph.saved", "test"),
        ("bo", "approval.approved", approval["id"]),
        ("ada", "credential.used", "shop"),
        ("ada", "credential.removed", "shop"),
    ]
    [used] = ada.items("/audit", action="credential.used")
    assert used["details"] == {"run": run["id"], "step": "pay:1"}
    assert len(ada.audit("credential")) == 3
    assert "sk-shop-key" not in json.dumps(ada.get("/audit"))
    with pytest.raises(Exception, match="never changed"):
        stack.sql("DELETE FROM audit")


def test_the_team_is_managed_from_the_command_line(ada):
    def says(*args):
        done = ada.cli(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    key = says("key", "create", "ci", "--scope", "read,run", "--expires-in", "90d").strip()
    [made] = [found for found in ada.items("/keys") if found["ending"] == key[-4:]]
    says("key", "revoke", made["id"][:8])

    assert made["scopes"] == ["read", "run"]
    assert "revoked" in says("key", "list")
    assert says("member", "invite", "bo@example.com", "--role", "editor").startswith(f"{ada.url}/auth/invitation/")
    assert "bo@example.com" in says("member", "invitations")
    assert "key.revoked" in says("audit", "--action", "key")
    assert "operators" in ada.cli("workspace", "list").stderr


def test_a_second_key_for_a_member_leaves_their_role(ada):
    ada.member("bo", "editor")

    assert ada.post("/members", {"name": "bo"})["role"] == "editor"
