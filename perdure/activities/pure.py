"""Runs the steps of a burst. A retry computes them again, except for waits and for what depends on timing or
position: those it takes from the earlier run, so that the steps downstream get the same inputs and are reused."""

import asyncio
from typing import TypeAlias

from perdure.activities import rehearsal, reuse
from perdure.activities.frame import Frame, Pending, RunView
from perdure.blocks.runner import Yields
from perdure.blocks.waits import Suspension
from perdure.engine import jobs
from perdure.engine.parcels import Parcel
from perdure.engine.state import Fan, Reason
from perdure.graph.values import Json, digest
from perdure.services.platform import Platform
from perdure.store.tables import Step
from perdure.store.values import Values, decode, encode

Result: TypeAlias = Yields | Pending


class PureSteps:
    def __init__(self, platform: Platform, run: RunView, values: Values, burst: int) -> None:
        self._platform, self._run, self._values, self._burst = platform, run, values, burst
        self._reused: set[str] = set()

    async def result(self, frame: Frame, row: dict[str, Json]) -> Result:
        """Raises a BlockError if the step fails. What a later retry will need is noted in `row`."""
        attempt = await frame.prepare()
        if self._run.dry and (sample := rehearsal.pinned(frame)) is not None:
            return sample
        result: Result
        try:
            result = await attempt.run(frame.node.timeout)
        except Suspension as suspension:
            result = frame.suspended(suspension)
        if self._run.dry and isinstance(result, jobs.Waiting) and result.reason is Reason.SIGNAL:
            return rehearsal.sampled(frame, attempt)
        if frame.node.parts:  # An agent is never reused as a whole: its turns and calls are, one by one.
            return result
        if frame.node.calls is not None:
            return await self._called(frame, frame.node.calls, row, result)
        if not (isinstance(result, jobs.Waiting) or frame.job.call > 1 or frame.gathers_a_merge):
            return result
        row["fingerprint"], row["idempotency_key"] = frame.fingerprint(), row["idempotency_key"] or frame.key
        if self._run.lineage and frame.job.call == 1:
            async with self._platform.database.transaction() as session:
                earlier = await reuse.predecessor(session, frame, frame.job.step, self._reused, self._burst)
            if earlier:
                self._reused.add(str(earlier.idempotency_key))
                row.update(idempotency_key=earlier.idempotency_key, reused_from=earlier.run_id)
                return await frame.yields_of(earlier.outputs, self._values_of(earlier))
        return result

    async def _called(self, frame: Frame, callee: str, row: dict[str, Json], result: Result) -> Result:
        """A sub-graph's place follows from what was streamed into its call, and not from the order of the calls."""
        identity, earlier = await frame.identity(), None
        if self._run.lineage:
            async with self._platform.database.transaction() as session:
                earlier = await reuse.same_call(session, frame, identity)
        place = (earlier and earlier.idempotency_key) or identity[:16]
        row["fingerprint"], row["idempotency_key"] = identity, place
        if isinstance(result, jobs.Spawned):
            result.fan.place = place
            if earlier and "items" in (earlier.inputs or ()) and frame.inputs and result.fan.items is not None:
                row["labels"] = await self._label_items(result.fan, frame.inputs["items"], earlier)
        elif earlier and earlier.outputs and isinstance(result, list):
            topology = self._run.program.graphs[callee]
            if merged := {name for name, wire in topology.graph.outputs.items() if wire in topology.merged}:
                before = await frame.yields_of(earlier.outputs, self._values_of(earlier))
                return before if _unordered(before, merged) == _unordered(result, merged) else result
        return result

    async def _label_items(self, fan: Fan, items: list[Json], earlier: Step) -> Json:
        values = self._values_of(earlier)
        known = dict(await values.value(decode(earlier.labels))) if earlier.labels else {}
        labels = await asyncio.to_thread(
            reuse.relabel, items, await values.value(decode(earlier.inputs["items"])), known
        )
        fan.labels = self._values.pack([Parcel(label) for label in labels])
        return encode(self._values.parcel(known))

    def _values_of(self, step: Step) -> Values:
        return self._platform.values(step.workspace_id, step.run_id)


def _unordered(yields: Yields, merged: set[str]) -> str:
    """Equal for results of `flow.call` or `flow.each` that differ only in the order within these outputs."""

    def plain(outputs: dict[str, Json]) -> Json:
        return {k: sorted(map(digest, v)) if k in merged and isinstance(v, list) else v for k, v in outputs.items()}

    pins = dict(yields)
    return digest([list(map(plain, pins.get("results", [pins.get("outputs", {})]))), pins.get("failures")])
