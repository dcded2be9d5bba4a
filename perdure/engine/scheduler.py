"""The engine. `apply` tells it what happened, and `take` hands out the next job of a lane.

A node fires only when its job is taken, so the driver decides how much runs at once and a stopped scope starts
nothing more. All but `state` is an index that the constructor rebuilds, so an engine can be put away and revived
whenever no burst job is out.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace

from perdure.engine import events, jobs
from perdure.engine.agenda import Agenda, size
from perdure.engine.parcels import ByWire, Parcel, take, take_last
from perdure.engine.state import Call, Fan, Note, Phase, Reason, Scope, State, Step
from perdure.engine.wires import Wires
from perdure.graph.plan import ROOT, Lane, Node, Plan
from perdure.graph.topology import Topology

MAX_NOTES = 100

_SHARED_WAITS = (Reason.BUDGET, Reason.CREDITS, Reason.PAUSED)


def topologies(plan: Plan) -> dict[str, Topology]:
    return {key: Topology(graph) for key, graph in plan.graphs.items()}


def first_state(inputs: Parcel, deadline: float | None = None, paused: bool = False) -> State:
    return State(scopes={ROOT: Scope(ROOT, item=[inputs])}, deadline=deadline, paused=paused)


class Engine:
    def __init__(self, graphs: Mapping[str, Topology], state: State) -> None:
        self.state = state
        self._graphs = graphs
        self._wires = {key: Wires(scope, graphs[scope.graph]) for key, scope in state.scopes.items()}
        self._chores: dict[str, None] = {}
        self._children: dict[str, dict[str, None]] = {}
        """For a step with a fan, its open scopes; for an agent's, its open calls."""
        self._agenda = Agenda(state, self._wires, self._children, self._lane)
        self._agenda.load = sum(size(self.node_of(step)) for step in state.steps.values())
        self._agenda.load += sum(size(wires.graph) for wires in self._wires.values())
        self.waiting = {key: step for key, step in state.steps.items() if step.phase is Phase.WAITING}
        self._timed = {key: step for key, step in state.steps.items() if step.phase is Phase.CALLING and step.deadline}
        for key, step in state.steps.items():
            if step.caller and step.phase is not Phase.DONE:
                self._children.setdefault(step.caller, {})[key] = None
            if step.phase in (Phase.READY, Phase.CHILDREN):
                self._agenda.add(self._lane(step), key)
        for key, wires in self._wires.items():
            if wires.scope.caller is not None:
                self._children.setdefault(wires.scope.caller, {})[key] = None
            self._agenda.add_nodes(key, wires.review(wires.graph.nodes))
            self._settle(key)

    @property
    def finished(self) -> bool:
        return not self.state.scopes

    def has_job(self, lane: Lane) -> bool:
        return bool(lane is Lane.BURST and self._chores) or self._agenda.next(lane) is not None

    def next_node(self, lane: Lane) -> str | None:
        candidate = self._agenda.next(lane)
        return self.state.steps[candidate].node if isinstance(candidate, str) else candidate and candidate[1]

    def take(self, lane: Lane) -> jobs.Job | None:
        while True:
            if lane is Lane.BURST and self._chores:
                key = next(iter(self._chores))
                del self._chores[key]
                return self._chore(key)
            if (candidate := self._agenda.next(lane)) is None:
                return None
            self._agenda.remove(lane, candidate)
            if isinstance(candidate, tuple):
                if fired := self._fire(*candidate):
                    return self._start(fired)
            elif (fan := self.state.steps[candidate].fan) and self.state.steps[candidate].phase is Phase.CHILDREN:
                self._spawn(candidate, fan)
            else:
                return self._start(candidate)

    def next_deadline(self) -> tuple[float, str | None] | None:
        """The next moment at which time matters, with the step that waits for it (None for the run's deadline)."""
        moments: list[tuple[float, str | None]] = [
            (step.deadline, key)
            for key, step in (*self.waiting.items(), *self._timed.items())
            if step.deadline is not None
        ]
        if self.state.deadline is not None:
            moments.append((self.state.deadline, None))
        return min(moments, key=lambda moment: moment[0], default=None)

    def node_of(self, step: Step) -> Node:
        return self._graphs[self._graph_of(step)].graph.nodes[step.node].action(step.undoes is not None, step.part)

    def apply(self, event: events.Event) -> None:
        state = self.state
        match event:
            case events.Reported(key, outcome):
                self._reported(key, state.steps[key], outcome)
            case events.Opened(key, sent, failure, label):
                wires = self._wires[key]
                wires.scope.place += f":{label}"
                wires.scope.opened, wires.scope.item = True, []
                if failure:
                    self._fail(key, failure)
                wires.deliver(sent)
                self._agenda.add_nodes(key, wires.review(wires.graph.nodes))
                self._settle(key)
            case events.Recalled(key, undone, graph, node, args, older):
                state.scopes[key].undo += older
                state.steps[f"{undone}:undo"] = step = Step(key, node, Phase.READY, args, undoes=graph)
                self._agenda.load += size(self.node_of(step))
                state.scopes[key].open[node] = [f"{undone}:undo"]
                self._resume(f"{undone}:undo", step)
            case events.Closed():
                self._closed(event)
            case events.Signalled(name, payload):
                state.signals.setdefault(name, []).append(payload)
                self._match_signals(name)
            case events.Lost(key):
                state.steps[key].calls -= 1
                self._resume(key, state.steps[key])
            case events.Woken(target):
                self._wake(target)
            case events.TimePassed(now):
                self._expire(now)
            case events.Stopped():
                self._end_early(Note("stopped", "The run that started this one no longer waits for it."))
            case events.Paused(paused):
                state.paused = paused and not state.cancelled
                if not paused:
                    self._wake(None)
            case events.Cancelled() if not self.finished:
                state.cancelled, state.paused = True, False
                self._stop(ROOT)

    # Handing out work

    def _fire(self, key: str, name: str) -> str | None:
        wires = self._wires[key]
        scope, limit = wires.scope, wires.graph.max_steps
        if scope.steps >= limit:
            message = f"The graph ran {limit:,} steps without ending. Give its loop an exit, or raise max_steps."
            self._fail(key, Note("step-limit", message, name))
            return None
        scope.steps += 1
        scope.fired[name] = number = scope.fired.get(name, 0) + 1
        step = f"{key}.{name}:{number}" if key else f"{name}:{number}"
        self.state.steps[step] = Step(key, name, Phase.READY, wires.take(name))
        self._agenda.load += size(wires.graph.nodes[name])
        scope.open.setdefault(name, []).append(step)
        self._agenda.add_nodes(key, wires.review([name]))
        return step

    def _start(self, key: str) -> jobs.RunStep:
        step = self.state.steps[key]
        step.phase, step.nudged = Phase.RUNNING, False
        step.calls += 1
        return jobs.RunStep(
            step=key,
            node=step.node,
            call=step.calls,
            graph=self._graph_of(step),
            scope=step.scope,
            place=self.state.scopes[step.scope].place,
            depth=self.state.scopes[step.scope].depth,
            args=step.args,
            undo=step.undoes is not None,
            gate=self._gated(step),
            approved=step.approved,
            timed_out=step.timed_out,
            memo=step.memo,
            fan=step.fan,
            halted=step.halted,
            caller=step.caller,
            given=step.given,
            part=step.part,
            reserving=self._wires[ROOT].reserving(),
        )

    def _chore(self, key: str) -> jobs.Job:
        wires = self._wires[key]
        scope = wires.scope
        if not scope.opened:
            fan = None if scope.caller is None else self.state.steps[scope.caller].fan
            inputs, item = (fan.inputs, scope.item) if fan else (scope.item, [])
            return jobs.OpenScope(key, scope.graph, inputs, item, scope.index)
        # One that was stopped along with its caller leaves its log to the caller's scope, so that all go newest first.
        overruled = self.state.cancelled or (scope.caller is not None and self.state.steps[scope.caller].halted)
        if scope.stopped and scope.undo and not overruled:
            entries = [take_last(scope.undo)] if scope.undoing else scope.undo
            scope.undo, scope.undoing = scope.undo if scope.undoing else [], True
            return jobs.RecallUndo(key, entries)
        for warning in () if scope.stopped else wires.leftovers():
            _note(self.state.warnings, warning)
        return jobs.CloseScope(key, scope.graph, scope.index, wires.outputs(), wires.skipped(), scope.failure)

    def _graph_of(self, step: Step) -> str:
        return self.state.scopes[step.scope].graph if step.undoes is None else step.undoes

    def _gated(self, step: Step) -> bool:
        return self.node_of(step).approval is not None and not step.approved

    def _lane(self, step: Step) -> Lane:
        return Lane.ACTIVITY if self._gated(step) else self.node_of(step).lane

    # Steps

    def _reported(self, key: str, step: Step, outcome: jobs.Outcome) -> None:
        step.reason, step.timed_out, step.memo = None, False, []
        wires = self._wires[step.scope]
        match outcome:
            case jobs.Done(sent, undo, then, answer):
                if step.caller and (then or answer):
                    self.state.steps[step.caller].rounds, self.state.steps[step.caller].memo = then, answer
                if undo is not None:
                    self.state.undoable += 1
                    wires.scope.undo.append(Parcel([self.state.undoable, undo]))
                self._end(key, step, sent)
            case jobs.Failed(error, sent):
                if step.undoes is not None:
                    message = f"Undoing step {key.removesuffix(':undo')} failed: {error.message}"
                    _note(self.state.errors, Note("undo-failed", message, step.node))
                elif step.caller:
                    if step.vital:
                        caller = self.state.steps[step.caller]
                        caller.rounds, caller.memo = [], [Parcel({"error": asdict(error)})]
                elif step.node not in wires.topology.handled:
                    if wires.graph.keep_going:
                        where = f" (in step {key})" if step.scope else ""
                        _note(self.state.errors, replace(error, message=error.message + where))
                    else:
                        self._fail(step.scope, error)
                self._end(key, step, sent)
            case jobs.Withdrawn():
                self._end(key, step, {})
            case _ if self.state.cancelled:
                self._end(key, step, {})
            case jobs.Waiting(reason, deadline, signal, memo):
                step.reason, step.memo = reason, memo
                if step.halted or (step.nudged and reason is not Reason.TIMER):
                    self._resume(key, step)
                    return
                step.phase, step.deadline, step.signal = Phase.WAITING, deadline, signal
                self.waiting[key] = step
                if signal is not None:
                    self._match_signals(signal)
            case jobs.Cleared(approved):
                step.approved = approved
                self._resume(key, step)
            case jobs.Spawned(fan):
                step.phase, step.fan = Phase.CHILDREN, replace(fan, stopped=step.halted)
                self._tend(key, step)
            case jobs.Calling(rounds, until):
                step.phase, step.rounds, step.deadline = Phase.CALLING, rounds, until
                if until:
                    self._timed[key] = step
                self._next_round(key, step)

    def _resume(self, key: str, step: Step) -> None:
        self.waiting.pop(key, None)
        self._timed.pop(key, None)
        step.phase, step.deadline, step.signal = Phase.READY, None, None
        self._agenda.add(self._lane(step), key)

    def _end(self, key: str, step: Step, sent: ByWire) -> None:
        """Delivers a step's outputs once those of the node's earlier firings have gone."""
        wires, steps = self._wires[step.scope], self.state.steps
        step.phase, step.sent, step.args, step.approved, step.fan = Phase.DONE, sent, {}, [], None
        step.given = []
        if step.part:
            self._agenda.load -= size(self.node_of(steps.pop(key)))
            self._returned(key, step)
            return
        firings = wires.scope.open[step.node]
        while firings and steps[firings[0]].phase is Phase.DONE:
            self._agenda.load -= size(self.node_of(step))
            self._agenda.add_nodes(step.scope, wires.deliver(steps.pop(firings.pop(0)).sent))
        if not firings:
            del wires.scope.open[step.node]
        if step.undoes is None and wires.able & wires.topology.bit[step.node]:
            self._agenda.add_nodes(step.scope, [step.node])
        for later in firings if step.caller else ():
            self._agenda.add(self._lane(steps[later]), later)
        self._settle(step.scope)
        self._returned(key, step)

    def _wake(self, target: str | None) -> None:
        steps = self.state.steps
        for key in steps if target is None else [target] if target in steps else []:
            step = steps[key]
            if step.phase is Phase.RUNNING:
                step.nudged = True
            elif key in self.waiting and (
                step.reason in _SHARED_WAITS or (target and self._lane(step) is Lane.ACTIVITY)
            ):
                self._resume(key, step)

    def _match_signals(self, name: str) -> None:
        queue = self.state.signals.get(name, [])
        for key, step in list(self.state.steps.items()) if queue else ():
            if queue and step.signal == name:
                step.memo = take(queue, 1)
                self._resume(key, step)
        if not queue:
            self.state.signals.pop(name, None)

    def _end_early(self, reason: Note) -> None:
        self.state.paused = False
        if not self.finished and not self.state.scopes[ROOT].stopped:
            self._fail(ROOT, reason)

    def _expire(self, now: float) -> None:
        if self.state.deadline is not None and self.state.deadline <= now and not self.finished:
            self.state.deadline = None
            self._end_early(Note("run-timeout", "The run did not end within settings.timeout."))
        due = [(s.deadline, key) for key, s in self.waiting.items() if s.deadline is not None and s.deadline <= now]
        for _, key in sorted(due):
            self.waiting[key].timed_out = True
            self._resume(key, self.waiting[key])
        for key, step in sorted(self._timed.items(), key=lambda item: item[0]):
            if step.deadline and step.deadline <= now and self._timed.pop(key, None):
                step.timed_out, step.deadline = True, None
                self._stop_calls(key)

    # Agents

    def _next_round(self, key: str, step: Step) -> None:
        if step.halted or step.timed_out or not step.rounds:
            step.rounds = []
            self._release(key, step)
            return
        for call in step.rounds.pop(0):
            self._call(key, step, call)

    def _call(self, caller: str, agent: Step, call: Call) -> None:
        wires = self._wires[agent.scope]
        args = {} if call.node == agent.node else wires.lent(call.node, agent.args)
        step = Step(
            agent.scope, call.node, Phase.READY, args, caller=caller, given=call.given, part=call.part, vital=call.vital
        )
        self.state.steps[call.step] = step
        self._agenda.load += size(self.node_of(step))
        self._children.setdefault(caller, {})[call.step] = None
        if not call.part:
            wires.scope.fired[call.node] = wires.scope.fired.get(call.node, 0) + 1
            wires.scope.open.setdefault(call.node, []).append(call.step)
        self._resume(call.step, step)

    def _returned(self, key: str, step: Step) -> None:
        if step.caller:
            del self._children[step.caller][key]
            if not self._children[step.caller]:
                del self._children[step.caller]
                self._next_round(step.caller, self.state.steps[step.caller])

    def _stop_calls(self, caller: str) -> None:
        for key in list(self._children.get(caller, ())):
            self._halt(key)

    # Scopes

    def _spawn(self, caller: str, fan: Fan) -> None:
        step = self.state.steps[caller]
        key = caller if fan.items is None else f"{caller}:{fan.started}"
        depth = self.state.scopes[step.scope].depth + 1
        item = [parcel for values in (fan.items, fan.labels) if values for parcel in take(values, 1)]
        scope = Scope(fan.graph, caller, fan.started, depth, fan.place, item)
        fan.started += 1
        self.state.scopes[key], self._wires[key] = scope, Wires(scope, self._graphs[fan.graph])
        self._children.setdefault(caller, {})[key] = None
        self._chores[key] = None
        self._tend(caller, step)
        self._agenda.load += size(self._wires[key].graph)

    def _tend(self, key: str, step: Step) -> None:
        """Lets a step with a fan open another scope or, after the last, gather the results."""
        fan = step.fan
        if fan and not fan.stopped and fan.started < fan.total:
            self._agenda.add(Lane.BURST, key)
        elif key not in self._children:
            self._release(key, step)

    def _settle(self, key: str) -> None:
        wires = self._wires[key]
        if wires.scope.opened and not wires.scope.stopped:
            self._agenda.add_nodes(key, wires.close())
        if not wires.scope.open and not wires.able:
            self._chores[key] = None

    def _closed(self, event: events.Closed) -> None:
        if event.failure and not self.state.scopes[event.scope].stopped:
            self._fail(event.scope, event.failure)  # It undoes its steps, and is then closed again.
            return
        scope = self.state.scopes.pop(event.scope)
        self._agenda.load -= size(self._wires.pop(event.scope).graph)
        self._agenda.scope_closed()
        if scope.caller is None:
            return
        step, siblings = self.state.steps[scope.caller], self._children[scope.caller]
        assert step.fan is not None
        del siblings[event.scope]
        if not siblings:
            del self._children[scope.caller]
        if step.undoes is None:
            self.state.scopes[step.scope].undo += scope.undo
        if scope.failure or not scope.stopped:
            step.fan.results += event.result
            step.fan.failed += scope.failure is not None
            step.fan.done += scope.failure is None
        self._tend(scope.caller, step)

    def _fail(self, key: str, failure: Note) -> None:
        scope = self.state.scopes[key]
        if self.state.cancelled:
            return
        if scope.caller is None:
            _note(self.state.errors, failure)
        if scope.stopped:
            return
        scope.failure = failure
        self._stop(key)
        if scope.caller is not None and (fan := self.state.steps[scope.caller].fan) and not fan.skip_failures:
            self._stop_fan(scope.caller, fan)

    def _stop(self, key: str) -> None:
        """Nothing new starts in a scope. Running steps finish, waits are withdrawn, and undoing goes on."""
        wires = self._wires[key]
        wires.scope.stopped, wires.able = True, 0
        for step in [step for firings in wires.scope.open.values() for step in firings]:
            self._halt(step)
        self._settle(key)

    def _halt(self, key: str) -> None:
        step = self.state.steps.get(key)
        if step is None or (step.undoes is not None and not self.state.cancelled):
            return
        step.halted = True
        if step.phase is Phase.CHILDREN and step.fan:
            self._stop_fan(key, step.fan)
            self._tend(key, step)
        elif step.phase is Phase.CALLING:
            self._stop_calls(key)
        elif step.phase in (Phase.READY, Phase.WAITING):
            self._release(key, step)

    def _stop_fan(self, caller: str, fan: Fan) -> None:
        fan.stopped = True
        for child in list(self._children.get(caller, ())):
            self._stop(child)

    def _release(self, key: str, step: Step) -> None:
        """Lets a step that waited be called for the last time."""
        self._resume(key, step)
        if self.state.cancelled:  # The record of a cancelled run is closed all at once, at its end.
            self._end(key, step, {})


def _note(notes: list[Note], note: Note) -> None:
    if len(notes) < MAX_NOTES and not (note.code == "leftover-values" and note in notes):
        notes.append(note)
    elif len(notes) == MAX_NOTES:
        notes.append(Note("more", f"Only the first {MAX_NOTES} are listed here. The run's steps show the rest."))
