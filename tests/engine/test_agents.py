"""Agents in the engine alone, with outcomes, their order, stops and revivals that a seed decides."""

import random
from collections import Counter

import pytest

from perdure.blocks.registry import installed
from perdure.engine import events, jobs, snapshot
from perdure.engine.parcels import Parcel
from perdure.engine.scheduler import Engine, first_state, topologies
from perdure.engine.state import Call, Note, Reason
from perdure.graph.compiler import compile_graph
from perdure.graph.plan import Lane
from perdure.graph.reading import Document
from tests.support.stack import graph

AGENTS = graph("""
    nodes:
      boss: {block: ai.agent, with: {model: ollama/x, prompt: Go}, tools: [helper, get]}
      other: {block: ai.agent, with: {model: ollama/x, prompt: Go}, tools: [get, sum]}
      helper: {block: ai.agent, with: {model: ollama/x}, tools: [get, sum]}
      get: {block: http.request, concurrency: 2}
      sum: {block: math.calculate, approval: true}
      all: {block: flow.value, from: {value: {source: get.body, collect: true}}}
      maybe: {block: flow.value}
""")
PLAN = compile_graph(Document(AGENTS), installed()).plan
NODES = PLAN.graphs[""].nodes
[COLLECTED] = NODES["all"].wires


def turn(agent, node, number):
    return Call(f"{agent}.turn-{number}", node, part="turn", vital=True)


def outcome(rng, job):
    if job.halted:
        return jobs.Withdrawn("stopped")
    if job.gate:
        return jobs.Waiting(Reason.APPROVAL, 50) if job.call == 1 else jobs.Cleared([Parcel({})])
    if job.part:
        number = int(job.step.rpartition("-")[2])
        if number > 2 or rng.random() < 0.2:
            return jobs.Done({}, answer=[Parcel({})]) if rng.random() < 0.9 else jobs.Failed(Note("x", ""))
        tools = rng.choices(NODES[job.node].tools, k=rng.randint(1, 4))
        made = [Call(f"{job.caller}.{tool}:{number}{n}", tool) for n, tool in enumerate(tools)]
        return jobs.Done({}, then=[made, [turn(job.caller, job.node, number + 1)]])
    if NODES[job.node].parts and job.call == 1:
        return jobs.Calling([[turn(job.step, job.node, 1)]], rng.choice([None, None, 10]))
    if rng.random() < (0.2 if job.caller else 0.05):
        return jobs.Failed(Note("x", ""))
    return jobs.Done({COLLECTED: [Parcel(1)]} if job.node == "get" else {})


@pytest.mark.parametrize("seeds", [range(n, n + 100) for n in (0, 100, 200)], ids=str)
def test_turns_and_calls_keep_their_order_and_limits_and_every_run_ends(seeds):
    for rng in map(random.Random, seeds):
        engine, flying, ended = Engine(topologies(PLAN), first_state(Parcel({}))), [], Counter()
        while not engine.finished:
            if rng.random() < 0.2:
                engine = Engine(topologies(PLAN), snapshot.load(snapshot.dump(engine.state)))
            moves = [lane for lane in Lane if engine.has_job(lane)] + ["finish"] * bool(flying) * 2
            moves += ["time"] * bool(engine.next_deadline() and (not moves or rng.random() < 0.1))
            match rng.choice(moves) if rng.random() > 0.005 else "cancel":
                case "cancel":
                    engine.apply(events.Cancelled())
                case "time":
                    engine.apply(events.TimePassed(engine.next_deadline()[0]))
                case "finish":
                    job = flying.pop(rng.randrange(len(flying)))
                    engine.apply(events.Reported(job.step, result := outcome(rng, job)))
                    ended[job.node] += isinstance(result, jobs.Done)
                case lane:
                    match job := engine.take(lane):
                        case jobs.OpenScope():
                            engine.apply(events.Opened(""))
                        case jobs.CloseScope():
                            engine.apply(events.Closed("", []))
                        case jobs.RunStep():
                            beside = [
                                other for other in flying if other.caller == (job.caller if job.part else job.step)
                            ]
                            assert not beside, "An agent went on while a call of its own was open."
                            assert job.node != "all" or job.halted or len(job.args[COLLECTED]) == ended["get"]
                            assert job.node != "get" or not ended["all"]
                            flying.append(job)
                            assert sum(other.node == "get" and not other.halted for other in flying) <= 2

        assert (flying, engine.state.steps) == ([], {})
