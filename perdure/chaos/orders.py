"""The work of a chaos trial: one run for each order, with a person's part played through the API."""

import time
from dataclasses import dataclass

from perdure.chaos.receiver import ASKED_AMOUNT, BANK, MAIL, SHOP_KEY, TOKENS, Receiver
from perdure.client.api import Api
from perdure.errors import PerdureError
from perdure.graph.values import Json

CHOICES = ["approve", "edit"] * 4 + ["reject", "cancel"]
RECIPIENTS = ["customer", "accounts"]
CALL_COST = (TOKENS["prompt_tokens"] + TOKENS["completion_tokens"]) / 100
PATIENCE = 300


@dataclass
class Order:
    name: str
    choice: str
    """One of CHOICES."""
    run: Json = None
    """The run as last seen, from the moment that it was accepted."""
    decided: bool = False
    unknown_outcomes: int = 0
    trouble: str | None = None

    @property
    def amount(self) -> int | None:
        """What should be paid."""
        return {"approve": ASKED_AMOUNT, "edit": ASKED_AMOUNT - 10}.get(self.choice)


def prepare(api: Api, url: str) -> None:
    api.send("PUT", "/credentials/compatible", {"provider": "compatible", "base_url": f"{url}/v1"})
    api.send("PUT", "/credentials/shop", {"provider": "http", "api_key": SHOP_KEY, "hosts": ["127.0.0.1"]})
    api.send("PUT", "/prices", {"model": "compatible/chaos", "input": 100, "output": 100})
    api.post("/credits/grants", {"credits": 1_000_000})
    ask = {"model": "compatible/chaos", "fields": {"order": "string", "amount": "number"}, "max_tokens": 50}
    nodes = {
        "triage": {"block": "ai.extract", "with": ask, "from": {"prompt": "inputs.order"}},
        "manager": {"block": "human.approve", "with": {"editable": True}, "from": {"data": "triage.data"}},
        "pay": {
            "block": "http.request",
            "credential": "shop",
            "with": {"method": "POST", "url": url + BANK, "idempotent": True},
            "from": {"body": "manager.approved"},
        },
        "settle": {"block": "flow.sleep", "with": {"duration": "100ms"}, "from": {"value": "pay.body.order"}},
        "tell": {
            "block": "flow.each",
            "with": {"items": RECIPIENTS, "graph": "mail"},
            "from": {"inputs.order": "settle.value"},
        },
    }
    send = {
        "block": "http.request",
        "with": {"method": "POST", "url": url + MAIL},
        "from": {"body.order": "inputs.order", "body.to": "inputs.item"},
    }
    mail = {"inputs": {"order": "string", "item": "string"}, "nodes": {"send": send}}
    outputs = {"paid": "pay.body.amount", "rejected": "manager.rejected.amount"}
    document = {"format": 1, "name": "chaos", "inputs": {"order": "string"}, "nodes": nodes, "outputs": outputs}
    api.post("/graphs", document | {"graphs": {"mail": mail}})


def see_through(api: Api, receiver: Receiver, order: Order) -> None:
    deadline = time.monotonic() + PATIENCE
    try:
        order.run = api.post("/runs", {"graph": "chaos", "inputs": {"order": order.name}, "budget": 1000})
        route = f"/runs/{order.run['id']}"
        while not order.run["finished_at"] and time.monotonic() < deadline:
            order.run = api.get(route, wait=10)
            for wait in order.run["waiting_for"]:
                if wait["reason"] == "approval":
                    _decide(api, order)
                elif wait["reason"] == "outcome_unknown":  # As a person would: ask the other side.
                    body = api.get(f"{route}/steps/{wait['step']}")["inputs"]["body"]
                    arrived = any(receipt.body == body for receipt in receiver.receipts[MAIL, order.name])
                    api.post(f"{route}/steps/{wait['step']}/resolve", {"action": "done" if arrived else "retry"})
                    order.unknown_outcomes += 1
    except PerdureError as error:
        order.trouble = error.message


def _decide(api: Api, order: Order) -> None:
    if order.decided:
        raise PerdureError("It asked again for a decision that had been accepted.")
    if order.choice == "cancel":
        api.post(f"/runs/{order.run['id']}/cancel")
    else:
        [approval] = api.items("/approvals", run=order.run["id"])
        edit = {"data": {"order": order.name, "amount": order.amount}} if order.choice == "edit" else {}
        api.post(f"/approvals/{approval['id']}/decision", {"approve": order.choice != "reject", **edit})
    order.decided = True
