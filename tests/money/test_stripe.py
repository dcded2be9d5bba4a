"""Against a stand-in for Stripe's API, and events signed as Stripe's webhook documentation describes."""

import hashlib
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import httpx2
import pytest

from tests.support.stack import User, graph, unique
from tests.support.standin import Reply, StandIn

KEY, SIGNING_SECRET, SESSIONS = "sk_test_stand_in", "whsec_stand_in", "/v1/checkout/sessions"


class Stripe(StandIn):
    def __init__(self):
        super().__init__()
        self.sessions = {}
        self.on(SESSIONS, self.create)

    def create(self, call):
        form = dict(parse_qsl(call.body.decode()))
        if call.headers["authorization"] != f"Bearer {KEY}" or form["mode"] != "payment" or not form["success_url"]:
            return Reply(400, {"error": {"type": "invalid_request_error", "message": "Refused."}})
        name, item = unique("cs_test"), "line_items[0]"
        total = int(form[f"{item}[price_data][unit_amount]"]) * int(form[f"{item}[quantity]"])
        session = self.sessions[f"{self.url}/pay/{name}"] = {
            "id": name,
            "object": "checkout.session",
            "url": f"{self.url}/pay/{name}",
            "amount_subtotal": total,
            "amount_total": total,
            "currency": form[f"{item}[price_data][currency]"],
            "metadata": {key[9:-1]: value for key, value in form.items() if key.startswith("metadata[")},
            "payment_status": "unpaid",
        }
        return session

    def tell(self, session, type="checkout.session.completed", secret=SIGNING_SECRET, age=0, **changes):
        data = {"object": session | {"payment_status": "paid"} | changes}
        body, at = (
            json.dumps({"id": unique("evt"), "object": "event", "type": type, "data": data}),
            int(time.time() - age),
        )
        signature = hmac.new(secret.encode(), f"{at}.{body}".encode(), hashlib.sha256).hexdigest()
        headers = {"Stripe-Signature": f"t={at},v1={signature}"}
        return httpx2.post(f"{self.perdure}/hooks/stripe", content=body, headers=headers, trust_env=False).status_code


@pytest.fixture(scope="module")
def stripe(shared_stack):
    shared_stack.up()
    stripe = Stripe()
    with shared_stack.second_api(stripe_key=KEY, stripe_webhook_secret=SIGNING_SECRET, stripe_url=stripe.url) as url:
        stripe.perdure = url
        yield stripe
    stripe.close()


@pytest.fixture
def tenant(stack, stripe):
    user = stack.user(tier="standard", overage=1)
    return User(stack, user.workspace, user.key, stripe.perdure)


def buy(tenant, stripe):
    return stripe.sessions[tenant.post("/credits/checkout", {"credits": 500})["url"]]


def test_a_payment_counts_once_however_it_is_reported_and_lets_a_run_go_on(tenant, stripe, standin):
    run = tenant.run(graph("nodes: {buy: {block: acme.buy, with: {url: $url}}}", url=standin.on("/buy", 4)))
    session = buy(tenant, stripe)
    assert (run["waiting_for"][0]["reason"], tenant.ledger()) == ("credits", [])
    types = ["checkout.session.completed", "checkout.session.async_payment_succeeded"] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda type: stripe.tell(session, type), types)) == [200] * 6

    assert (tenant.ended(run)["status"], tenant.get("/credits")["balance"]) == ("completed", 496)


def test_what_is_forged_stale_unpaid_or_not_ours_grants_nothing(tenant, stripe):
    session = buy(tenant, stripe)
    events = [
        ({"secret": "whsec_guessed"}, 400),
        ({"age": 600}, 400),
        ({"payment_status": "unpaid"}, 200),
        ({"type": "checkout.session.expired"}, 200),
        ({"metadata": {}}, 200),
        ({"metadata": None}, 200),
        ({"currency": "jpy"}, 422),
        ({"amount_subtotal": -500}, 422),
    ]

    assert [stripe.tell(session, **changes) for changes, _ in events] == [status for _, status in events]
    assert httpx2.post(f"{stripe.perdure}/hooks/stripe", content=b"\xff", trust_env=False).status_code == 400
    assert tenant.ledger() == []


def test_stripes_refusal_does_not_pass_on_its_words(tenant, stripe):
    stripe.on(SESSIONS, Reply(401, {"error": {"message": f"Invalid API Key provided: {KEY}"}}), stripe.create)
    refused = tenant.raw("POST", "/credits/checkout", json={"credits": 500})

    assert (refused.json()["code"], KEY in refused.text) == ("stripe", False)
