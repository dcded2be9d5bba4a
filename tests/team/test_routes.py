"""Every route, with no key, a stranger's key and a viewer's key."""

import re
from uuid import uuid4

import httpx2
import pytest
from fastapi.routing import APIWebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from perdure.api import app
from tests.support.agents import agent
from tests.support.stack import graph

ASK = graph("nodes: {ask: {block: human.approve}}")
BODIES = {
    "decision": {"approve": True},
    "budget": {"budget": 1},
    "resolve": {"action": "fail"},
    "messages": {"text": "Hi"},
    "members": {"role": "owner"},
}
FOR_OPERATORS = re.compile(r"/(workspaces|tiers|users|me/sign-in-link)")
FOR_VIEWERS = {"/codec/decode", "/codec/encode"}
NOT_FOR_VIEWERS = {"/audit", "/invitations"}
NAME = "only-adas"
KEEP = graph(
    "nodes: {a: {block: memory.add, with: {text: $name}}, b: {block: store.seen, with: {key: $name}}}", name=NAME
)


@pytest.fixture
def names(ada):
    """One object of each kind in Ada's workspace, by the path parameter that names it."""
    run = ada.run(ASK | {"name": NAME})
    ada.put(f"/credentials/{NAME}", {"provider": "openai", "api_key": "sk-test-key"})
    ada.put("/prices", {"model": f"openai/{NAME}", "input": 1, "output": 1})
    ada.put("/block-prices", {"block": "acme.poll", "run": 1})
    ada.post("/credits/grants", {"credits": 1, "note": NAME})
    file = ada.send("PUT", f"/files/{NAME}", NAME.encode())
    ada.run(KEEP)
    return {
        "path": NAME,
        "file": file["file"],
        "memory_id": ada.get("/memories")["items"][0]["id"],
        "run_id": run["id"],
        "approval_id": ada.pending(run)[0]["id"],
        "invitation_id": ada.post("/invitations", {"name": f"{NAME}-guest"})["id"],
        "key_id": ada.with_key(name=NAME).key_id,
        "step": "ask:1",
        "name": NAME,
        "model": f"openai/{NAME}",
        "block": "acme.poll",
    }


def test_every_route_needs_a_key_and_the_role_and_hides_other_workspaces(stack, ada, names, model):
    talk = ada.run(agent())
    stranger, viewer = stack.user(), ada.member(NAME, "viewer")
    absent = {
        key: str(uuid4()) if key.endswith("_id") else value.replace(NAME, "nobodys") for key, value in names.items()
    }
    absent["file"] = "0" * 64
    document = httpx2.get(f"{ada.url}/openapi.json", trust_env=False).json()
    routes = [(method.upper(), path[len(app.PREFIX) :]) for path, item in document["paths"].items() for method in item]
    assert len(routes) > 55
    changes = ada.audit()

    for method, template in routes:
        step = {"run_id": talk["id"], "step": "clerk:1.turn-1"} if template.endswith("/request") else {}
        path, parts = template.format(**names | step), template.split("/")
        body = BODIES.get(parts[-1]) or BODIES.get(parts[1], {})
        for key in ("", "Bearer wrong", f"Basic {ada.key}"):
            assert ada.raw(method, path, {"Authorization": key}, content=b"{").status_code == 401, template
        if FOR_OPERATORS.match(template):
            assert [user.raw(method, path, json=body).status_code for user in (viewer, ada)] == [403, 403], template
            continue
        reads = (method == "GET" and template not in NOT_FOR_VIEWERS) or template in FOR_VIEWERS
        seen = viewer.raw(method, path, {"Accept": "application/json"}, json=body)
        assert seen.status_code == (200 if reads else 403), template
        if "{" in template and method != "PUT":
            theirs, missing = (stranger.raw(method, template.format(**n), json=body) for n in (names, absent))
            assert (theirs.status_code, unnamed(theirs.text, names)) == (404, unnamed(missing.text, absent)), template
        elif method == "GET":
            text = stranger.raw(method, path).text
            assert not [name for key, name in names.items() if name in text and key != "block"], template
            for query in (f"workspace={ada.workspace_name}", f"run={names['run_id']}"):
                text = stranger.raw(method, f"{path}?{query}").text
                assert NAME not in text, template

    assert (ada.get(f"/runs/{names['run_id']}")["status"], ada.audit()) == ("waiting", changes)


def unnamed(text, names):
    for name in sorted(names.values(), key=len, reverse=True):
        text = text.replace(name, "X")
    return text


def test_every_socket_does_too(stack, ada, names):
    sockets = [r.path for subject in app.SUBJECTS for r in subject.router.routes if isinstance(r, APIWebSocketRoute)]
    assert sockets

    for template in sockets:
        url = ada.url.replace("http", "ws") + app.PREFIX + template.format(**names)
        for key, status in (("", 401), (stack.user().key, 404), (ada.with_key(scopes=["run"]).key, 403)):
            with pytest.raises(InvalidStatus, match=str(status)):
                connect(url, additional_headers={"Authorization": f"Bearer {key}".strip()}, proxy=None)
        with connect(
            url, additional_headers={"Authorization": f"Bearer {ada.member('v', 'viewer').key}"}, proxy=None
        ) as s:
            assert "run.queued" in s.recv()


@pytest.mark.parametrize(
    "path", ["//api/v1/runs", "/x/../api/v1/runs", "/%61pi/v1/runs", "/API/v1/runs", "/api/v1/runs/"]
)
def test_no_spelling_of_a_path_gets_past_the_gate(ada, path):
    assert httpx2.get(ada.url + path, trust_env=False, follow_redirects=True).status_code in (401, 404)
