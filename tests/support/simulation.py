"""Drives the engine without Temporal or a database, finishing steps in an order that a seed decides."""

import asyncio
import json
import random
from dataclasses import dataclass, field, replace
from uuid import UUID

from perdure.activities import scopes
from perdure.activities.frame import Frame, RunView
from perdure.blocks.confined import Confined
from perdure.blocks.context import World
from perdure.blocks.failures import BlockError
from perdure.blocks.network import Network
from perdure.blocks.registry import installed
from perdure.blocks.waits import Suspension
from perdure.engine import events, jobs, snapshot
from perdure.engine.parcels import Parcel
from perdure.engine.scheduler import Engine, first_state
from perdure.graph.compiler import compile_graph
from perdure.graph.plan import Lane
from perdure.graph.reading import Document
from perdure.services.plans import Program
from perdure.store.values import ChunkCache, Values


@dataclass
class Result:
    status: str = ""
    outputs: dict = field(default_factory=dict)
    skipped: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    trace: list = field(default_factory=list)
    """("start", job) and (the outcome's class name, job), in order."""


def simulate(document, inputs=None, seed=0, *, cancel_after=None):
    return asyncio.run(_simulate(document, inputs or {}, random.Random(seed), cancel_after))


async def _simulate(document, inputs, rng, cancel_after):
    plan = compile_graph(Document(document), installed()).plan
    plan = replace(plan, graphs={key: _with_slow_nodes(graph, rng) for key, graph in plan.graphs.items()})
    program, confined = Program("", plan), Confined()
    run = RunView(UUID(int=1), UUID(int=1), program, installed(), World(Network(), confined, None, None), [], {})
    values = Values(None, ChunkCache(), run.workspace, run.id)
    engine, result, in_flight = Engine(program.graphs, first_state(Parcel(inputs))), Result(), []
    mirror = snapshot.dump(engine.state)

    async def finish(job):
        outcome = await _outcome(Frame(run, job, values))
        result.trace.append((type(outcome).__name__, job))
        engine.apply(events.Reported(job.step, outcome))

    while not engine.finished:
        if cancel_after is not None and len(result.trace) >= cancel_after and not engine.state.cancelled:
            result.trace.append(("cancel", None))
            engine.apply(events.Cancelled())
        if rng.random() < 0.15:  # As a burst does: move values to storage, and send the state on as a patch.
            for parcels in engine.state.parcel_lists():
                parcels[:] = values.pack(parcels) if parcels and rng.random() < 0.3 else parcels
            mirror = snapshot.patched(
                mirror, json.loads(json.dumps(snapshot.difference(mirror, snapshot.dump(engine.state))))
            )
            assert snapshot.load(mirror) == engine.state
            engine = Engine(program.graphs, snapshot.load(mirror))
        moves = [lane for lane in Lane if engine.has_job(lane)] + ["finish"] * bool(in_flight)
        moves += ["time"] * bool(engine.next_deadline())
        assert moves, "The run has not ended, yet nothing can happen."
        match move := rng.choice(moves):
            case "finish":
                await finish(in_flight.pop(rng.randrange(len(in_flight))))
            case "time":
                engine.apply(events.TimePassed(engine.next_deadline()[0]))
            case _:
                match job := engine.take(move):
                    case jobs.RunStep():
                        result.trace += [("start", job)] * (job.call == 1)
                        in_flight.append(job) if move is Lane.ACTIVITY else await finish(job)
                    case jobs.OpenScope():
                        engine.apply(await scopes.open_scope(run, job, values))
                    case jobs.RecallUndo():
                        engine.apply(await scopes.recall(job, values))
                    case jobs.CloseScope():
                        engine.apply(closed := await scopes.close_scope(run, job, values))
                        if not job.scope:
                            result.outputs, result.skipped = await values.value(closed.result[0]), job.skipped
                            result.status = "failed" if job.failure else "completed"
    await confined.close()
    assert not in_flight
    assert not engine.state.steps
    result.status = "cancelled" if engine.state.cancelled else result.status
    result.errors, result.warnings = engine.state.errors, engine.state.warnings
    return result


def _with_slow_nodes(graph, rng):
    """Runs about half of the nodes as if they were activities, so that their steps overlap."""
    nodes = {
        name: node if node.calls or rng.random() < 0.5 else replace(node, lane=Lane.ACTIVITY)
        for name, node in graph.nodes.items()
    }
    return replace(graph, nodes=nodes)


async def _outcome(frame):
    if frame.job.halted:
        return jobs.Withdrawn("stopped")
    try:
        try:
            return frame.done(await (await frame.prepare()).run(60))[0]
        except Suspension as suspension:
            return frame.suspended(suspension)
    except BlockError as error:
        return frame.failed(error)
