import time
from contextlib import ExitStack

import pytest

from tests.support.authority import CLIENT, CLIENT_SECRET, Authority
from tests.support.browser import Browser
from tests.support.stack import graph
from tests.support.standin import Reply

CALLS = """
    nodes: {all: {block: flow.each, with: {items: $items, graph: call, concurrency: 50}}}
    graphs: {call: {nodes: {get: {block: http.request, credential: drive, with: {url: $url}, retry: $retry}}}}
"""


@pytest.fixture
def service(ada):
    service = Authority()
    urls = {"authorize_url": f"{service.url}/authorize", "token_url": f"{service.url}/token"}
    oauth = {"client_id": CLIENT, "client_secret": CLIENT_SECRET, "scopes": ["files"], **urls}
    ada.put("/credentials/drive", {"provider": "http", "hosts": ["127.0.0.1"], "oauth": oauth})
    yield service
    service.close()


def connect(ada, service, expired=False):
    service.life = 1 if expired else 3600
    page = Browser(ada.url).get(ada.post("/credentials/drive/connect")["url"])
    assert "is ready" in page.text
    service.life = 3600
    time.sleep(1 * expired)
    return page.url


def calls(service, count=1, attempts=1):
    retry = {"attempts": attempts, "delay": "10ms"}
    return graph(CALLS, items=list(range(count)), url=f"{service.url}/resource", retry=retry)


def status(ada):
    return next(ada.items("/credentials"))["status"]


def refusal(ada, service):
    ada.post("/graphs", calls(service))
    return ada.raw("POST", "/runs", json={"graph": "test"}).json()["message"]


def test_a_credential_is_connected_once_by_pkce_and_no_token_is_kept_outside_vault(stack, ada, service):
    assert (status(ada), "perdure credential connect drive" in refusal(ada, service)) == ("not_connected", True)
    callback = connect(ada, service)

    assert Browser(ada.url).get(callback).status_code == 422
    assert (status(ada), ada.run(calls(service))["status"], service.grants) == (
        "ready",
        "completed",
        ["authorization_code"],
    )
    traces = stack.traces(ada)
    assert not [secret for secret in (*service.issued, CLIENT_SECRET) if secret in traces]


def test_a_forged_or_refused_consent_leaves_the_grant_as_it_was(ada, service):
    connect(ada, service)
    browser = Browser(ada.url)
    callback = browser.get(ada.post("/credentials/drive/connect")["url"], follow_redirects=False).headers["Location"]

    for forged in (callback + "x", callback.replace("code=", "error="), callback.replace("code=", "code=x")):
        assert browser.get(forged).status_code == 422
    assert ada.run(calls(service))["status"] == "completed"


def test_s24_fifty_calls_on_three_workers_share_one_refresh(stack, ada, service):
    with ExitStack() as workers:
        for _ in range(2):
            workers.enter_context(stack.process("worker"))
        connect(ada, service, expired=True)
        service.slow = 1
        runs = [ada.start(calls(service, 5)) for _ in range(10)]

        assert [ada.ended(run)["status"] for run in runs] == ["completed"] * 10
    events = [event for run in runs for event in stack.histories(run)[0].events]
    assert len({event.activity_task_started_event_attributes.identity for event in events} - {""}) > 1
    assert (service.grants.count("refresh_token"), len(service.calls("/resource"))) == (1, 50)


def test_s24_a_failure_of_the_token_endpoint_leaves_the_tokens_intact(ada, service):
    connect(ada, service, expired=True)
    service.on("/token", Reply(500, {"refresh_token": service.refresh_token}), service.token)
    [error] = ada.run(calls(service))["errors"]

    assert (error["code"], service.refresh_token in error["message"], status(ada)) == ("token-refresh", False, "ready")
    assert ada.run(calls(service, 5))["status"] == "completed"


def test_s24_a_revoked_grant_reads_reconnect_needed_until_it_is_connected_again(ada, service):
    connect(ada, service)
    service.revoke()
    [error] = ada.run(calls(service, attempts=3))["errors"]

    assert (error["code"], status(ada)) == ("reconnect-needed", "reconnect_needed")
    assert "reconnect needed" in refusal(ada, service)
    connect(ada, service)
    assert ada.run(calls(service))["status"] == "completed"


def test_a_token_that_is_refused_before_its_time_is_refreshed(ada, service):
    connect(ada, service)
    service.access_tokens.clear()

    assert ada.run(calls(service, 5, attempts=2))["status"] == "completed"
    assert service.grants.count("refresh_token") == 1
