"""Events that race with a step, given to the engine one at a time."""

from dataclasses import replace

from perdure.blocks.registry import installed
from perdure.engine import events, jobs
from perdure.engine.parcels import Parcel
from perdure.engine.scheduler import Engine, first_state, topologies
from perdure.engine.state import Reason
from perdure.graph.compiler import compile_graph
from perdure.graph.plan import Lane
from perdure.graph.reading import Document
from tests.support.stack import graph

ASK = "nodes: {ask: {block: human.approve}}"


def opened(text, catalog=None):
    plan = compile_graph(Document(graph(text)), catalog or installed()).plan
    engine = Engine(topologies(plan.outline()), first_state(Parcel({})))
    engine.apply(events.Opened(engine.take(Lane.BURST).scope))
    return engine


def test_a_decision_that_comes_before_its_wait_is_registered_is_not_lost():
    engine = opened(ASK)
    first = engine.take(Lane.ACTIVITY)
    engine.apply(events.Woken(first.step))
    engine.apply(events.Reported(first.step, jobs.Waiting(Reason.APPROVAL)))

    assert engine.take(Lane.ACTIVITY) == replace(first, call=2)
    engine.apply(events.Reported(first.step, jobs.Waiting(Reason.APPROVAL)))
    assert engine.take(Lane.ACTIVITY) is None


def test_a_lost_job_is_handed_out_again_as_the_same_call():
    engine = opened(ASK)
    first = engine.take(Lane.ACTIVITY)
    engine.apply(events.Lost(first.step))

    assert engine.take(Lane.ACTIVITY) == first


def test_a_wake_does_not_end_a_sleep():
    engine = opened("nodes: {nap: {block: flow.sleep, with: {duration: 1h}}}")
    step = engine.take(Lane.BURST).step
    engine.apply(events.Reported(step, jobs.Waiting(Reason.TIMER, 100)))
    for event in (events.Woken(step), events.Woken(), events.TimePassed(99)):
        engine.apply(event)

    assert (engine.take(Lane.BURST), engine.next_deadline()) == (None, (100, step))
