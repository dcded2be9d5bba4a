"""Random graphs under random orders of completion. Each test's seed is in its id, so a failure repeats."""

import random
from collections import Counter

import pytest

from tests.support.simulation import simulate

DEFAULT = "default"


def random_network(rng):
    """An acyclic graph without merges, and the streams that the rules give it, worked out node by node."""
    nodes, streams, once, above, fired = {}, {}, {}, {}, {}
    for number in range(rng.randint(3, 9)):
        name, wires, taken, above[f"n{number}"] = f"n{number}", {}, {}, set()
        for key in "ab"[: rng.randint(0 if number < 2 else 1, 2) if streams else 0]:
            source = rng.choice(list(streams))
            wire = wires[key] = {"source": source, "optional": rng.random() < 0.3, "collect": rng.random() < 0.25}
            upstream = above[source.split(".")[0]] | {source.split(".")[0]}
            above[name] |= upstream
            walkers = [other for other in upstream if nodes[other]["block"] == "flow.iterate"]
            dead = walkers and not any(fired[other] for other in walkers)
            values = ([] if dead and not streams[source] else [streams[source]]) if wire["collect"] else streams[source]
            taken[key] = (values, wire["collect"] or once[source], wire["optional"])
        firings = []
        while (not taken and not firings) or (
            any(len(firings) < len(values) for values, _, _ in taken.values())
            and all(
                len(firings) < len(values) or (static and values) or optional
                for values, static, optional in taken.values()
            )
        ):
            at = len(firings)
            args = {
                key: v[at] if at < len(v) else v[-1] if static and v else DEFAULT
                for key, (v, static, _) in taken.items()
            }
            firings.append({"a": DEFAULT, "b": DEFAULT} | args)
        fired[name], single = bool(firings), all(static for _, static, _ in taken.values())
        match rng.choice(["value", "sleep", "if", "iterate"]):
            case "iterate":
                items = [rng.randrange(3) for _ in range(rng.randrange(4))]
                nodes[name] = {"block": "flow.iterate", "with": {"items": items}, "after": list(wires.values())}
                streams[f"{name}.item"], once[f"{name}.item"] = items * len(firings), False
            case "if":
                wired = {"left" if key == "a" else "value": wire for key, wire in wires.items()}
                constants = {"left": DEFAULT, "op": "==", "right": 1, "value": DEFAULT}
                nodes[name] = {"block": "flow.if", "with": constants, "from": wired}
                for pin, holds in (("then", True), ("else", False)):
                    streams[f"{name}.{pin}"] = [args["b"] for args in firings if (args["a"] == 1) == holds]
                    once[f"{name}.{pin}"] = single
            case kind:
                constants = {"value": {"a": DEFAULT, "b": DEFAULT}} | ({"duration": "1s"} if kind == "sleep" else {})
                wired = {f"value.{key}": wire for key, wire in wires.items()}
                nodes[name] = {"block": f"flow.{kind}", "with": constants, "from": wired}
                streams[f"{name}.value"], once[f"{name}.value"] = firings, single
        if rng.random() < 0.3:
            nodes[name]["concurrency"] = rng.randint(1, 2)
    outputs = {source: {"source": source, "collect": True} for source in streams}
    skipped = [name for name in nodes if not fired[name]]
    return {"format": 1, "name": "random", "nodes": nodes, "outputs": outputs}, streams, skipped


@pytest.mark.parametrize("seed", range(30))
def test_every_order_of_completion_gives_what_the_rules_say(seed):
    rng = random.Random(seed)
    for _ in range(8):
        document, streams, skipped = random_network(rng)
        for _ in range(3):
            result = simulate(document, seed=rng.random())
            assert (result.status, result.outputs, result.skipped) == ("completed", streams, skipped), document
            running = Counter()
            for what, job in result.trace:
                running[job.node] += {"start": 1, "Done": -1}.get(what, 0)
                assert running[job.node] <= document["nodes"][job.node].get("concurrency", 1000)


def random_saga(rng):
    """Nested fans of steps that can be undone, some of which fail."""

    def body(depth):
        nodes = {}
        for number in range(rng.randint(1, 4)):
            kind = rng.choices(["value", "sleep", "fail", "each", "call"], [5, 2, 0.7, 2 * (depth < 2), depth < 2])[0]
            node = nodes[f"n{number}"] = {
                "block": f"flow.{kind}",
                "after": rng.sample(list(nodes), min(len(nodes), rng.randrange(2))),
            }
            if kind in ("each", "call"):
                name = f"g{rng.getrandbits(32)}"
                graphs[name] = body(depth + 1)
                node["with"] = {"graph": name} | (
                    {"items": [0] * rng.randrange(5), "concurrency": 2} if kind == "each" else {}
                )
            elif kind != "fail":
                node |= {"undo": {"block": "flow.value"}, "with": {"duration": "1s"} if kind == "sleep" else {}}
        return {"nodes": nodes}

    graphs = {}
    return {"format": 1, "name": "saga", **body(0), "graphs": graphs}


@pytest.mark.parametrize("seed", range(15))
def test_a_failure_starts_nothing_more_and_undoes_each_finished_step_once(seed):
    rng = random.Random(seed)
    for _ in range(12):
        document = random_saga(rng)
        result = simulate(document, seed=rng.random())
        work = [(what, job) for what, job in result.trace if not job.undo]
        done = [job for what, job in work if what == "Done" and not job.fan]
        undone = [job.step.removesuffix(":undo") for what, job in result.trace if what == "start" and job.undo]
        failures = [(at, job) for at, (what, job) in enumerate(work) if what == "Failed"]
        assert result.status == ("failed" if failures else "completed")
        assert sorted(undone) == (sorted(job.step for job in done) if failures else [])
        for scope in {job.scope for job in done} if failures else ():
            own = [job.step for job in done if job.scope == scope]
            assert [step for step in undone if step in own] == own[::-1]
        if failures and not failures[0][1].scope and len(failures) == 1:
            assert undone == [job.step for job in done][::-1]
        for at, failed in failures:
            inside = f"{failed.scope}." if failed.scope else ""
            assert not [job.step for what, job in work[at:] if what == "start" and job.step.startswith(inside)]


@pytest.mark.parametrize("seed", range(10))
def test_a_cancel_at_any_moment_ends_the_run_and_starts_nothing(seed):
    rng = random.Random(seed)
    for _ in range(12):
        result = simulate(random_saga(rng), seed=rng.random(), cancel_after=rng.randrange(15))
        kinds = [what for what, _ in result.trace]
        assert (result.status == "cancelled") == ("cancel" in kinds)
        assert "cancel" not in kinds or "start" not in kinds[kinds.index("cancel") :]


@pytest.mark.parametrize("seed", range(6))
def test_with_almost_no_room_a_run_still_does_all_its_work(monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(12):
        document = random_saga(rng)
        roomy = simulate(document, seed=seed)
        with monkeypatch.context() as tight:
            tight.setattr("perdure.engine.agenda.MAX_OPEN", 2)
            tight.setattr("perdure.engine.agenda.MAX_NESTED", 4)
            cramped = simulate(document, seed=seed)
        steps = [sorted(job.step for what, job in result.trace if what == "Done") for result in (roomy, cramped)]
        assert cramped.status == roomy.status
        assert roomy.status == "failed" or steps[0] == steps[1]
