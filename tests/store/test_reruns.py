"""Activities that Temporal runs a second time, called here as it would call them."""

import asyncio
from dataclasses import replace

import pytest
from temporalio.testing import ActivityEnvironment

from perdure.activities.worker import Activities
from perdure.engine import events, snapshot
from perdure.engine.jobs import Done, RunStep, Waiting
from perdure.engine.parcels import Parcel
from perdure.engine.scheduler import Engine, first_state
from perdure.store.tables import Run, now
from perdure.workflows.messages import BurstCall, RunRef, StepCall
from tests.support.stack import eventually, graph
from tests.support.standin import Held


@pytest.fixture
async def record(platform, ada):
    """Makes a run's record with no workflow behind it."""
    made = []

    async def make(document, lineage=()):
        ada.post("/graphs", document)
        program = await platform.plans.of_version(ada.workspace, "test", 1)
        made.append(
            run := Run(
                workspace_id=ada.workspace, graph="test", version=1, plan=program.ref, inputs=[{}], started_by="ada"
            )
        )
        run.lineage = list(lineage)
        async with platform.database.transaction() as session:
            session.add(run)
        return RunRef(run.id, ada.workspace, program.ref, bool(lineage)), program

    yield make
    for run in made:
        async with platform.journal(ada.workspace, run.id) as journal:
            journal.run.finished_at = now()


async def in_a_new_worker(platform, name, call):
    activities = Activities(platform)
    try:
        return await ActivityEnvironment().run(getattr(activities, name), call)
    finally:
        await activities.close()


async def test_a_burst_that_runs_again_repeats_its_reply_or_replaces_its_records(platform, ada, record):
    ref, program = await record(
        graph("""
        nodes:
          nap: {block: flow.sleep, with: {duration: 1h}}
          news: {block: flow.wait, with: {signal: news}}
          echo: {block: flow.value, from: {value: news.payload}}
    """)
    )
    run = {"id": ref.id}

    def call(payload):
        engine = Engine(program.graphs, first_state(Parcel({})))
        engine.apply(events.Signalled("news", Parcel(payload)))
        return BurstCall(ref, 1, snapshot.dump(engine.state))

    first = await in_a_new_worker(platform, "burst", call("lost"))
    log = ada.log(run)
    assert (await in_a_new_worker(platform, "burst", call("lost")), ada.log(run)) == (first, log)

    await in_a_new_worker(platform, "burst", call("kept"))
    assert [step["outputs"] for step in ada.steps(run, node="echo")] == [{"value": "kept"}]
    assert len(ada.steps(run)) == 3


PAY = "nodes: {pay: {block: http.request, with: {method: POST, url: $url}}}\noutputs: {body: pay.body}"


@pytest.fixture
def paying(platform, standin):
    platform.settings = replace(platform.settings, allow_hosts=("127.0.0.1",))
    return lambda reply: graph(PAY, url=standin.on("/pay", reply))


async def test_a_step_whose_reply_was_lost_gives_its_recorded_result(platform, standin, record, paying):
    ref, _ = await record(paying("paid"))
    replies = [await in_a_new_worker(platform, "step", StepCall(ref, RunStep("pay:1", "pay"))) for _ in range(2)]

    assert ([reply.outcome for reply in replies], len(standin.calls())) == ([Done({0: [Parcel("paid")]})] * 2, 1)


async def test_the_late_result_of_a_worker_given_up_on_ends_the_unknown_outcome(platform, ada, standin, record, paying):
    ref, _ = await record(paying(held := Held("paid")))
    slow = asyncio.create_task(in_a_new_worker(platform, "step", StepCall(ref, RunStep("pay:1", "pay"))))
    while not standin.calls():
        await asyncio.sleep(0.01)
    second = await in_a_new_worker(platform, "step", StepCall(ref, RunStep("pay:1", "pay")))
    held.release()
    await slow
    woken = await in_a_new_worker(platform, "step", StepCall(ref, RunStep("pay:1", "pay", call=2)))

    assert (second.outcome, woken.outcome) == (Waiting("outcome_unknown"), Done({0: [Parcel("paid")]}))
    assert (len(standin.calls()), ada.steps({"id": ref.id})[0]["status"]) == (1, "completed")


async def test_a_burst_of_a_retry_that_is_computed_again_still_reuses(platform, ada, record):
    document = graph("nodes: {news: {block: flow.wait, with: {signal: news}}, nap: {block: human.approve}}")
    first = ada.run(document)
    ada.act(first, "signals/news")
    eventually(lambda: ada.steps(first, status="completed"))
    ada.act(first, "cancel")
    ref, _ = await record(document, lineage=[first["id"]])
    for busy in (False, True):
        await in_a_new_worker(platform, "burst", BurstCall(ref, 1, snapshot.dump(first_state(Parcel({}))), busy))

    assert [(step["status"], step["reused_from"]) for step in ada.steps({"id": ref.id})] == [("completed", first["id"])]
