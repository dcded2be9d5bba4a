import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import PASSWORD, Browser, chromium
from tests.support.stack import graph, unique


@pytest.fixture
def browser(stack):
    """Makes browsers, which all come from one address that no other test has."""
    address = f"2001:db8::{random.getrandbits(16):x}:{random.getrandbits(16):x}"
    return lambda: Browser(stack.status.url, address)


def invite(owner, name, role="editor"):
    return owner.post("/invitations", {"name": name, "role": role})["url"]


@pytest.fixture
def bo(ada, browser):
    """A browser that has accepted an invitation."""
    bo = browser()
    bo.name = unique("bo")
    bo.submit(invite(ada, bo.name), password=PASSWORD)
    return bo


def test_in_chromium_a_person_joins_gets_a_key_signs_out_and_in_again(ada):
    name, complaints = f"{unique('bo')}@example.com", []
    with chromium() as program:
        page = program.new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(invite(ada, name))
        page.get_by_label("New password").fill(PASSWORD)
        page.get_by_role("button", name="Join").click()
        page.get_by_role("button", name="Make an API key").click()
        key = page.locator("pre").inner_text().rpartition("=")[2]
        assert page.evaluate("document.cookie") == ""
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("heading", name=f"Signed in as {name}").wait_for()

    assert ada.raw("GET", "/me", {"Authorization": f"Bearer {key}"}).json()["role"] == "editor"
    assert complaints == []
    actions = [action for _, action, _ in ada.audit("sign-in")]
    assert actions == ["sign-in.succeeded", "sign-in.ended", "sign-in.succeeded"]


def test_an_invitation_survives_a_preview_and_a_weak_password_and_works_once(stack, ada, browser):
    url = invite(ada, name := unique("bo"), "approver")

    assert browser().get(url).status_code == 200
    assert "12" in (weak := browser().submit(url, password="short")).text
    with ThreadPoolExecutor() as pool:
        racers = [browser() for _ in range(3)]
        list(pool.map(lambda racer: racer.submit(url, password=PASSWORD), racers))
    assert [me for racer in racers if (me := racer.me())] == [(name, ada.workspace_name, "approver")]
    assert (weak.status_code, browser().get(url).status_code) == (422, 404)
    assert stack.sql("SELECT password FROM users WHERE name = $1", name)[0][0].startswith("$argon2id$")


def test_an_invitation_ends_when_withdrawn_expired_or_its_maker_is_no_owner(stack, ada, browser):
    withdrawn, expired = (ada.post("/invitations", {"name": unique("bo")}) for _ in range(2))
    kept_by_cy = invite(ada.member("cy", "owner"), unique("cy"), "owner")
    ada.send("DELETE", f"/invitations/{withdrawn['id']}")
    stack.sql("UPDATE invitations SET expires_at = now() WHERE id = $1", expired["id"])
    ada.send("PATCH", "/members/cy", {"role": "viewer"})

    for url in (withdrawn["url"], expired["url"], kept_by_cy):
        assert browser().submit(url, password=PASSWORD).status_code == 404


def test_another_workspaces_owner_cannot_take_over_a_name(stack, ada, bo, browser):
    mallory, theirs = stack.user(), browser()
    url = invite(mallory, bo.name)

    assert theirs.submit(url, password="a password of my own").status_code == 401
    assert mallory.member(bo.name, "owner").get("/me")["workspace"] == mallory.workspace_name
    assert bo.submit("/auth/workspace", workspace=mallory.workspace_name).status_code == 404
    assert mallory.raw("POST", f"/users/{bo.name}/reset").status_code == 403
    bo.submit(url, password=PASSWORD)
    assert bo.me()[1] == mallory.workspace_name
    bo.submit("/auth/workspace", workspace=ada.workspace_name)
    assert bo.me()[1] == ada.workspace_name


def test_a_name_that_was_only_added_opens_nothing_to_whoever_signs_in_under_it(stack, ada, browser):
    ada.member(name := unique("robot"), "owner")
    theirs = browser()
    theirs.submit(invite(stack.user(), name), password=PASSWORD)

    assert theirs.submit("/auth/workspace", workspace=ada.workspace_name).status_code == 404


def test_guesses_are_limited_even_all_at_once_and_lock_nobody_else_out(stack, ada, bo, browser):
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: browser().sign_in(bo.name, f"guess {n}").status_code, range(8)))
    refused = browser().sign_in(bo.name)

    assert sorted(statuses) == [401] * 5 + [429] * 3
    assert (refused.status_code, 0 < int(refused.headers["Retry-After"]) <= 60) == (429, True)
    assert Browser(ada.url, "2001:db8::1").sign_in(bo.name).status_code == 200
    assert ada.audit("sign-in.failed") == [(bo.name, "sign-in.failed", bo.name)] * 5


def test_an_unknown_name_looks_like_a_wrong_password_and_is_not_logged(stack, bo, browser):
    typed = unique("my-password")
    unknown, wrong = browser().sign_in(typed, "wrong"), browser().sign_in(bo.name, "wrong")

    assert (unknown.status_code, unknown.text.replace(typed, bo.name)) == (401, wrong.text)
    assert typed not in str(stack.sql("SELECT * FROM audit") + stack.sql("SELECT * FROM throttles"))
    assert "&lt;b&gt;" in browser().sign_in('"><b>', "wrong").text


def test_no_other_page_can_use_a_session(ada, bo):
    run = ada.run(graph("nodes: {ask: {block: human.approve}}"))
    path, cookie = f"/api/v1/approvals/{ada.pending(run)[0]['id']}/decision", "=".join(*bo.cookies.items())

    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": ada.stack.status.temporal_ui}):
        assert bo.post(path, json={"approve": True}, headers=headers).status_code == 403
        assert bo.post("/auth/key", headers=headers).status_code == 403
    url = f"{ada.url.replace('http', 'ws')}/api/v1/runs/{run['id']}/events"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin="http://127.0.0.1:1", additional_headers={"Cookie": cookie}, proxy=None)
    assert ada.raw("GET", "/me", {"Authorization": f"Bearer {cookie.partition('=')[2]}"}).status_code == 401
    assert bo.post(path, json={"approve": True}, headers={"Origin": ada.url}).json()["decided_by"] == bo.name


def test_only_temporals_ui_may_call_the_codec_from_another_page(stack, bo):
    for origin, status in ((stack.status.temporal_ui, 200), ("http://127.0.0.1:1", 403)):
        reply = bo.post("/api/v1/codec/decode", json={"payloads": []}, headers={"Origin": origin})

        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (status, status == 200)


def test_a_new_password_a_reset_and_a_removal_each_end_sessions(stack, ada, bo, browser):
    other, third = browser(), browser()
    other.sign_in(bo.name)
    assert bo.submit("/auth/password", old="wrong", password="another good password").status_code == 401
    bo.submit("/auth/password", old=PASSWORD, password="another good password")
    assert (bool(bo.me()), other.me(), other.sign_in(bo.name).status_code) == (True, None, 401)

    third.submit(stack.operator().post(f"/users/{bo.name}/reset")["url"], password=PASSWORD)
    assert (bo.me(), bool(third.me())) == (None, True)

    ada.send("DELETE", f"/members/{bo.name}")
    assert (third.me(), third.sign_in(bo.name).status_code) == (None, 401)


def test_open_signs_the_owner_in_once_and_a_narrow_key_cannot(stack, browser):
    operator, first, second = stack.operator(), browser(), browser()
    url = operator.cli("open", "--no-browser").stdout.strip()
    first.get(url)

    assert (first.me(), second.get(url).status_code) == (("owner", "default", "owner"), 401)
    assert operator.with_key(scopes=["admin"]).raw("POST", "/me/sign-in-link").status_code == 403


def test_a_reset_link_does_not_outlive_its_user_or_a_new_password(stack, ada, bo, browser):
    reset = f"/users/{bo.name}/reset"
    stale = stack.operator().post(reset)["url"]
    bo.submit("/auth/password", old=PASSWORD, password="another good password")
    assert browser().get(stale).status_code == 404

    stale = stack.operator().post(reset)["url"]
    ada.send("DELETE", f"/members/{bo.name}")
    assert browser().get(stale).status_code == 404
