"""The promises that a chaos trial checks. Each check yields one line for each breach."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from temporalio.client import Client
from temporalio.service import RPCError

from perdure.chaos.orders import CALL_COST, RECIPIENTS, Order
from perdure.chaos.receiver import ASKED_AMOUNT, BANK, MAIL, MODEL, Receiver
from perdure.client.api import Api
from perdure.graph.values import Json

_CLOSE_SECONDS = 60


class Verdict:
    def __init__(self, api: Api, receiver: Receiver, orders: list[Order], temporal_address: str) -> None:
        self._api, self._receipts, self._orders, self._temporal = api, receiver.receipts, orders, temporal_address
        self._runs = {run["id"]: run for run in api.items("/runs")}
        self.entries = list(api.items("/credits/ledger"))
        self._by_run: defaultdict[str, list[Json]] = defaultdict(list)
        for entry in self.entries:
            self._by_run[entry["run"]].append(entry)
        self._accepted = [
            (order, self._runs[order.run["id"]]) for order in orders if order.run and order.run["id"] in self._runs
        ]

    def breaches(self) -> dict[str, list[str]]:
        return {
            "no accepted run is lost or doubled": list(self._all_runs_end()),
            "every accepted decision is applied, once": list(self._decisions_apply()),
            "no once effect is repeated or lost": list(self._mail_goes_once()),
            "no finished step is called or charged again": list(self._charges_match()),
            "no hold is left": list(self._holds_close()),
            "the ledger balances": list(self._ledger_balances()),
            "the database and Temporal agree": asyncio.run(self._disagreements()),
        }

    def _all_runs_end(self) -> Iterator[str]:
        started = Counter(run["inputs"]["order"] for run in self._runs.values())
        for order in self._orders:
            if order.trouble or started[order.name] != 1 or not (order.run and order.run["finished_at"]):
                state = order.run and (order.run["status"], order.run["waiting_for"])
                yield f"{order.name} has {started[order.name]} runs: {order.trouble or state}"

    def _decisions_apply(self) -> Iterator[str]:
        for order, run in self._accepted:
            expected = {
                "cancel": ("cancelled", {}),
                "reject": ("completed", {"rejected": ASKED_AMOUNT}),
            }.get(order.choice, ("completed", {"paid": order.amount}))
            # The bank pays once for each key.
            paid = list({receipt.key: receipt.body["amount"] for receipt in self._receipts[BANK, order.name]}.values())
            if (run["status"], run["outputs"]) != expected or paid != ([order.amount] if order.amount else []):
                yield f"{order.name} ({order.choice}) is {run['status']}, paid {paid}, errors {run['errors']}"

    def _mail_goes_once(self) -> Iterator[str]:
        for order, _ in self._accepted:
            sent = sorted(receipt.body["to"] for receipt in self._receipts[MAIL, order.name])
            if sent != (sorted(RECIPIENTS) if order.amount else []):
                yield f"{order.name} sent mail to {sent}"

    def _charges_match(self) -> Iterator[str]:
        """One exact charge for the call that counted. Any other call was cut short, and has an estimate of its own."""
        for order, run in self._accepted:
            calls = self._receipts[MODEL, order.name]
            settled = [entry for entry in self._by_run[run["id"]] if entry["kind"] == "settle"]
            exact = [entry["amount"] for entry in settled if not entry["estimated"]]
            steps = self._api.get(f"/runs/{run['id']}/steps", node="triage")["items"]
            ends = [datetime.fromisoformat(step["finished_at"]).timestamp() for step in steps if step["finished_at"]]
            if (
                exact != [CALL_COST]
                or len(calls) > len(settled)
                or any(call.at > min(ends, default=0) for call in calls)
            ):
                yield f"{order.name} made {len(calls)} model calls, and was charged {[e['amount'] for e in settled]}"

    def _holds_close(self) -> Iterator[str]:
        for run, entries in self._by_run.items():
            if run and (left := _sums(entries)["held"]):
                yield f"run {run} still holds {left / 10**6} credits"

    def _ledger_balances(self) -> Iterator[str]:
        sums, account = _sums(self.entries), self._api.get("/credits")
        reported = {
            "available": account["balance"],
            "held": account["held"],
            "spent": account["spent"],
            "granted": -account["granted"],
        }
        for name, credits in reported.items():
            if sums[name] != round(credits * 10**6):
                yield f"the entries put {name} at {sums[name] / 10**6}, and the account at {credits}"
        for run in self._runs.values():
            if _sums(self._by_run[run["id"]])["spent"] != round(run["cost"] * 10**6):
                yield f"the cost of run {run['id']} is not the sum of its entries"

    async def _disagreements(self) -> list[str]:
        client, found = await Client.connect(self._temporal), []
        deadline = asyncio.get_running_loop().time() + _CLOSE_SECONDS
        for run in self._runs.values():
            try:
                handle = client.get_workflow_handle(run["id"])
                # The record is written a moment before the workflow closes.
                while (
                    not (state := await handle.describe()).close_time and asyncio.get_running_loop().time() < deadline
                ):
                    await asyncio.sleep(0.2)
                status = state.status.name.lower().replace("canceled", "cancelled") if state.status else "unknown"
            except RPCError as error:
                status = error.message
            if status != run["status"]:
                found.append(f"run {run['id']} is {run['status']} in the database, and {status} in Temporal")
        return found


def _sums(entries: list[Json]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for entry in entries:
        sums[entry["source"]] -= round(entry["amount"] * 10**6)
        sums[entry["target"]] += round(entry["amount"] * 10**6)
    return sums
