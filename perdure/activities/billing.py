"""What one attempt of a step holds, and what it then costs."""

from collections import Counter
from decimal import Decimal

from pydantic_core import to_json
from sqlalchemy import func
from sqlmodel import col, select

from perdure.activities.frame import Frame
from perdure.blocks.failures import BlockError, Uncertain
from perdure.blocks.runner import Attempt, Yields
from perdure.blocks.waits import Suspension
from perdure.engine.state import Note
from perdure.graph.plan import ROOT
from perdure.graph.tools import TURN
from perdure.services import records
from perdure.services.money import prices
from perdure.store import ledger
from perdure.store.journal import Journal
from perdure.store.ledger import MICROS, Refusal
from perdure.store.tables import Run, Step

_SHORT = {
    Refusal.BUDGET: ("over-budget", "the run's budget"),
    Refusal.CREDITS: ("no-credit", "the workspace's credit"),
}


class Bill:
    def __init__(self, frame: Frame, attempt: Attempt, step: str, claim: str) -> None:
        self._frame, self._attempt, self._step, self._key = frame, attempt, step, f"{frame.run.id}/{step}/{claim}"
        self._rate, self._rates = Decimal(1), attempt.block.rates
        self._most: Decimal | None = None
        self._by_use = True
        """Whether what the block reports counts. A price set for the block replaces that."""
        self._bytes = 0
        self.bound = 0
        self.kept = 0
        """How much of the budget is reserved for other nodes."""

    @property
    def _charge(self) -> ledger.Charge:
        return ledger.Charge(self._key, self._step, self._attempt.block.id, self._attempt.meter.model)

    async def estimate(self) -> None:
        self._most = await self._attempt.most_cost()

    async def quote(self, journal: Journal, row: Step) -> None:
        """For a dry run: notes what would have been held, once."""
        if row.estimate is None:
            await self._bound(journal, row)
            row.estimate = min(self.bound, ledger.MOST_AT_ONCE)
            journal.run.estimate = min((journal.run.estimate or 0) + row.estimate, ledger.MOST_GRANTED)
            if self._most is None:
                records.warn(
                    journal, Note("unpriced-model", "The estimate lacks a model with no known price.", row.node)
                )
            elif self._frame.job.part == TURN and not self._frame.changes:
                message = "The estimate covers one turn of this agent, and no call of a tool."
                records.warn(journal, Note("partial-estimate", message, row.node))

    async def _bound(self, journal: Journal, row: Step) -> None:
        frame = self._frame
        row.model = row.model if self._attempt.meter.model is None else self._attempt.meter.model
        self._rate, replaced = await prices.terms(journal.session, journal.run.workspace_id, self._attempt.block.id)
        if replaced:
            self._rates, self._most, self._by_use = replaced, replaced.run, False
        self._bytes = len(to_json(frame.inputs)) if self._rates.byte else 0
        self.bound = self._price((self._most or 0) + self._rates.byte * self._bytes, frame.node.timeout)

    async def hold(self, journal: Journal, row: Step) -> Refusal | None:
        """Raises a BlockError if no wait would help, or if the graph would rather fail than wait."""
        frame, run, session = self._frame, journal.run, journal.session
        await self._bound(journal, row)
        if self._most is None:
            await self._unpriced(journal, row)
        if self.bound > ledger.MOST_AT_ONCE:
            raise BlockError("The step could cost over a billion credits. Check its price.", code="over-budget")
        if not self.bound:
            return None
        self.kept = await self._reserved(journal)
        above = ledger.micros(frame.run.program.plan.kept_above)
        refusal = await ledger.hold(session, run, self._charge, self.bound, self.kept, above)
        if refusal in _SHORT and frame.run.program.plan.fail_at_cap and ":undo" not in self._step:
            code, what = _SHORT[refusal]
            raise BlockError(
                f"The step may cost {self.bound / MICROS:g} credits, more than is left of {what}.", code=code
            )
        return refusal

    async def settle(self, journal: Journal, result: Yields | BlockError | Suspension, seconds: float) -> None:
        cost = self._cost(result, min(seconds, self._frame.node.timeout))
        if cost and (credential := self._attempt.ctx.credential) and credential.base_url and not credential.trusted:
            cost = min(cost, self.bound)  # Or whoever runs that server could spend past every limit.
        if cost or self.bound:
            await ledger.settle(journal.session, journal.run, self._charge, cost)

    async def waive(self, journal: Journal) -> None:
        """For an attempt that surely cost nothing."""
        if self.bound:
            await ledger.release(journal.session, journal.run, self._charge)

    async def drop(self, journal: Journal) -> None:
        """For an attempt that was cut off. A person's cancel makes it free; a deadline leaves its cost unknown."""
        if self.bound:
            await ledger.settle(
                journal.session, journal.run, self._charge, 0 if journal.run.status == "cancelled" else None
            )

    def count_tokens(self, row: Step) -> None:
        if tokens := self._attempt.meter.tokens:
            total: Counter[str] = Counter(row.usage)
            total.update(tokens)
            row.usage = dict(total)

    def _price(self, credits: Decimal, seconds: float) -> int:
        return ledger.micros((credits + self._rates.second * Decimal(str(seconds))) * self._rate)

    def _cost(self, result: Yields | BlockError | Suspension, seconds: float) -> int | None:
        """None if the attempt may have been billed, but nobody knows how much."""
        meter, for_bytes = self._attempt.meter, self._rates.byte * self._bytes
        if self._by_use and meter.estimated:
            return None
        if self._by_use and meter.charged is not None:
            return self._price(meter.charged + for_bytes, seconds)
        if isinstance(result, list):
            return self._price((self._most or 0) + for_bytes, seconds)
        if isinstance(result, Suspension):
            return self._price(Decimal(0), seconds)
        return None if isinstance(result, Uncertain) and not result.code.startswith("http-") else 0

    async def _unpriced(self, journal: Journal, row: Step) -> None:
        run, advice = journal.run, "Set one with `perdure price MODEL INPUT OUTPUT`."
        first = await journal.session.get_one(Run, run.family) if run.family else run
        if (
            run.budget is not None
            or first.budget is not None
            or (await ledger.account(journal.session, run.workspace_id)).overage is not None
        ):
            message = f"The model has no known price, so it cannot run under a limit. {advice}"
            raise BlockError(message, code="unpriced-model")
        records.warn(
            journal, Note("unpriced-model", f"The model has no known price and is not charged. {advice}", row.node)
        )

    async def _reserved(self, journal: Journal) -> int:
        """What other nodes have yet to spend of their reserves. Far from the cap, the whole reserves will do."""
        run, nodes, own = journal.run, self._frame.run.program.plan.graphs[ROOT].nodes, self._step.partition(":")[0]
        reserves = {name: ledger.micros(nodes[name].reserve) for name in self._frame.job.reserving if name != own}
        if run.budget is None or run.cost + run.held + self.bound + sum(reserves.values()) <= run.budget:
            return sum(reserves.values())
        kept = 0
        for name, reserve in reserves.items():
            if not (nodes[name].once and (first := await journal.step(f"{name}:1")) and first.finished_at):
                its_steps = (Step.run_id == run.id, col(Step.id).startswith(f"{name}:", autoescape=True))
                spent = (await journal.session.exec(select(func.sum(Step.cost)).where(*its_steps))).one()
                kept += max(reserve - int(spent or 0), 0)
        return kept
