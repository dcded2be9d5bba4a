"""A burst's work at the edges of a scope: binding its inputs, reading its undo log, and gathering its outputs."""

from dataclasses import asdict

from perdure.activities import reuse
from perdure.activities.frame import RunView
from perdure.activities.wiring import scatter
from perdure.engine import events, jobs
from perdure.engine.parcels import ByWire
from perdure.engine.state import Note
from perdure.graph.inputs import bind
from perdure.graph.plan import INPUTS
from perdure.graph.values import Json, flaw
from perdure.store.values import TooLarge, Values
from perdure.workflows.payloads import adapter


async def open_scope(run: RunView, job: jobs.OpenScope, values: Values) -> events.Opened:
    topology = run.program.graphs[job.graph]
    given = dict(await values.value(job.inputs[0]))
    label = ""
    if job.item:
        supplied = {"item": await values.value(job.item[0]), "index": job.index}
        label = await values.value(job.item[1]) if job.item[1:] else reuse.label(supplied["item"])
        given |= {name: value for name, value in supplied.items() if name in topology.graph.inputs}
    inputs, problems = bind(topology.graph.inputs, given)
    if problems:
        return events.Opened(job.scope, failure=Note("invalid-input", " ".join(p.message for p in problems[:5])))
    sent = scatter(topology.graph, topology.outgoing[INPUTS], INPUTS, list(inputs.items()))
    return events.Opened(job.scope, values.light(sent), label=label)


async def recall(job: jobs.RecallUndo, values: Values) -> events.Recalled:
    *older, newest = sorted(await values.open(job.entries), key=lambda parcel: parcel.value[0])
    entry = newest.value[1]
    args = adapter(ByWire).validate_python(entry["args"])
    return events.Recalled(job.scope, entry["step"], entry["graph"], entry["node"], args, older)


async def close_scope(run: RunView, job: jobs.CloseScope, values: Values) -> events.Closed:
    """The result is `{index, outputs}` or `{index, error}`. A run keeps its outputs so far even if it has failed."""
    if job.failure and job.scope:
        return events.Closed(job.scope, [values.parcel({"index": job.index, "error": asdict(job.failure)})])
    graph = run.program.graphs[job.graph].graph
    outputs: dict[str, Json] = {}
    try:
        for name, parcels in job.outputs.items():
            opened = [parcel.value for parcel in await values.open(parcels)]
            outputs[name] = opened if graph.wires[graph.outputs[name]].collect else opened[-1]
        if reason := flaw([outputs]):
            return events.Closed(job.scope, [], Note("invalid-output", f"An output of the graph {reason}."))
        result = values.parcel({"index": job.index, "outputs": outputs} if job.scope else outputs)
    except TooLarge as error:
        return events.Closed(job.scope, [], Note(error.code, f"The graph's outputs cannot be kept. {error.message}"))
    return events.Closed(job.scope, [result])
