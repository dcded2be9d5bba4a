"""One chaos trial, from an empty folder to a report."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from perdure.chaos import killer, orders
from perdure.chaos.receiver import BANK, MAIL, MODEL, Receiver
from perdure.chaos.throwaway import throwaway
from perdure.chaos.verdict import Verdict
from perdure.client.api import Api
from perdure.local import Installation

AT_ONCE = 32


@dataclass(frozen=True)
class Report:
    seed: int
    runs: int
    kills: int
    killed: dict[str, int]
    seconds: int
    figures: dict[str, int]
    breaches: dict[str, list[str]]
    kept: str | None = None
    """After a breach, the folder of the stopped installation, with its logs."""

    @property
    def passed(self) -> bool:
        return not any(self.breaches.values())


def run_trial(runs: int, kills: int, seed: int, say: Callable[[str], None]) -> Report:
    with throwaway() as installation:
        report = _trial(installation, runs, kills, seed, say)
        if report.passed:
            return report
        installation.down()
        return replace(report, kept=str(installation.home.rename(f"{installation.home}-kept")))


def _trial(installation: Installation, runs: int, kills: int, seed: int, say: Callable[[str], None]) -> Report:
    rng, began = random.Random(seed), time.monotonic()
    status, striker = installation.up(say=say), killer.Killer(installation)
    api, plan = Api(status.url, installation.token(), patience=120), killer.plan(kills, rng)
    work = [orders.Order(f"order-{n}", rng.choice(orders.CHOICES)) for n in range(runs)]
    with Receiver(striker.on_request) as receiver:
        pool, strikes = ThreadPoolExecutor(AT_ONCE), ThreadPoolExecutor(1)
        try:
            orders.prepare(api, receiver.url)
            # Each kill gets its share of the runs, so that all kills meet work in progress.
            shares = [work[n * runs // max(kills, 1) : (n + 1) * runs // max(kills, 1)] for n in range(max(kills, 1))]
            started: list[Future[None]] = []
            for number, share in enumerate(shares):
                while sum(not future.done() for future in started) > AT_ONCE // 2:
                    time.sleep(0.1)
                go = threading.Event()
                strike = strikes.submit(striker.carry_out, plan[number], go) if plan else None
                while strike and not (go.wait(0.1) or strike.done()):
                    pass
                started += [pool.submit(orders.see_through, api, receiver, order) for order in share]
                if strike:
                    strike.result()
                    done = sum(future.done() for future in started)
                    say(f"Kill {number + 1} of {kills}: {', '.join(plan[number].victims)}. {done} runs have ended.")
            for future in started:
                future.result()
        finally:
            for executor in (pool, strikes):
                executor.shutdown(wait=False, cancel_futures=True)
            receiver.shutdown()
    verdict = Verdict(api, receiver, work, status.temporal_address)
    breaches = verdict.breaches()
    requests = Counter(path for (path, _), receipts in receiver.receipts.items() for _ in receipts)
    figures = {
        "decisions and cancels": sum(order.decided for order in work),
        "model calls": requests[MODEL],
        "attempts charged as estimates": sum(entry["estimated"] for entry in verdict.entries),
        "payments": sum(order.amount is not None for order in work),
        "payment requests": requests[BANK],
        "messages": requests[MAIL],
        "unknown outcomes resolved": sum(order.unknown_outcomes for order in work),
    }
    killed = dict(Counter(name for kill in plan for name in kill.victims))
    return Report(seed, runs, kills, killed, round(time.monotonic() - began), figures, breaches)
