"""Runs the steps of a burst. A retry computes them again, except for waits and for what depends on timing or
position: those it takes from the earlier run, so that the steps downstream get the same inputs and are reused."""

import asyncio
from typing import TypeAlias

from perdure.activities import reuse
from perdure.activities.frame import Frame, RunView
from perdure.blocks.runner import Yields
from perdure.blocks.waits import Suspension
from perdure.engine import jobs
from perdure.engine.parcels import Parcel
from perdure.engine.state import Fan
from perdure.graph.values import Json, in_any_order
from perdure.services.platform import Platform
from perdure.store.tables import Step
from perdure.store.values import Values, decode, encode

Result: TypeAlias = Yields | jobs.Waiting | jobs.Spawned


class PureSteps:
    def __init__(self, platform: Platform, run: RunView, values: Values) -> None:
        self._platform, self._run, self._values = platform, run, values
        self._reused: set[str] = set()

    async def result(self, frame: Frame, row: dict[str, Json]) -> Result:
        """Raises a BlockError if the step fails. What a later retry will need is noted in `row`."""
        attempt = await frame.prepare()
        result: Result
        try:
            result = await attempt.run(frame.node.timeout)
        except Suspension as suspension:
            result = frame.suspended(suspension)
        if frame.node.calls is not None:
            return await self._in_earlier_place(frame, row, result)
        if frame.job.call == 1 and (isinstance(result, jobs.Waiting) or frame.gathers_a_merge):
            row["fingerprint"], row["idempotency_key"] = frame.fingerprint(), frame.key
            if self._run.lineage:
                async with self._platform.database.transaction() as session:
                    earlier = await reuse.predecessor(session, frame, frame.job.step, self._reused)
                if earlier:
                    self._reused.add(str(earlier.idempotency_key))
                    row.update(idempotency_key=earlier.idempotency_key, reused_from=earlier.run_id)
                    return await self._yields_of(frame, earlier)
        return result

    async def _in_earlier_place(self, frame: Frame, row: dict[str, Json], result: Result) -> Result:
        """A merge may fire a sub-graph's calls in another order than before, or order their outputs otherwise."""
        earlier = None
        if self._run.lineage:
            async with self._platform.database.transaction() as session:
                earlier = await reuse.same_call(session, frame)
        if isinstance(result, jobs.Spawned):
            result.fan.place = (earlier and earlier.idempotency_key) or result.fan.place
            row["fingerprint"], row["idempotency_key"] = frame.fingerprint(), result.fan.place
            if earlier and earlier.inputs and "items" in earlier.inputs and frame.inputs and result.fan.items:
                row["labels"] = await self._label_items(result.fan, frame.inputs["items"], earlier)
        elif earlier and earlier.outputs and isinstance(result, list) and self._has_merged_lists:
            before = await self._yields_of(frame, earlier)
            return before if in_any_order(dict(before)) == in_any_order(dict(result)) else result
        return result

    @property
    def _has_merged_lists(self) -> bool:
        return any(topology.merged for topology in self._run.program.graphs.values())

    async def _yields_of(self, frame: Frame, earlier: Step) -> Yields:
        return await frame.yields_of(earlier.outputs, self._platform.values(earlier.workspace_id, earlier.run_id))

    async def _label_items(self, fan: Fan, items: list[Json], earlier: Step) -> Json:
        values = self._platform.values(earlier.workspace_id, earlier.run_id)
        before = await values.value(decode(earlier.inputs["items"]))
        labels = await values.value(decode(earlier.labels)) if earlier.labels else list(map(str, range(len(before))))
        labels = await asyncio.to_thread(reuse.relabel, items, before, labels, self._run.id.hex[:8])
        fan.labels = self._values.pack([Parcel(label) for label in labels])
        return encode(self._values.parcel(labels))
