"""Each rule of what a graph means, under many orders of completion."""

import pytest

from tests.support.cases import CASES, check
from tests.support.simulation import simulate
from tests.support.stack import graph

SEEDS = range(12)


def outcomes(text, **inputs):
    return [simulate(graph(text), inputs, seed) for seed in SEEDS]


def started(result):
    return [job.step for what, job in result.trace if what == "start"]


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    for seed in range(4):
        result = simulate(case["graph"], case.get("inputs"), seed)
        codes = [error.code for error in result.errors]
        check(
            case["expect"],
            status=result.status,
            outputs=result.outputs,
            skipped=result.skipped,
            errors=codes,
            warnings=result.warnings,
        )


RULES = {
    "what follows a collect comes once, so it serves a whole stream": (
        """
        nodes:
          walk: {block: flow.iterate, with: {items: [1, 2]}}
          all: {block: flow.value, from: {value: {source: walk.item, collect: true}}}
          pair: {block: flow.value, from: {value.one: walk.item, value.all: all.value}}
        outputs: {pairs: {source: pair.value, collect: true}}
        """,
        {"pairs": [{"one": 1, "all": [1, 2]}, {"one": 2, "all": [1, 2]}]},
    ),
    "static: false gives its value once": (
        """
        nodes:
          walk: {block: flow.iterate, with: {items: [1, 2]}}
          ten: {block: flow.value, with: {value: 10}}
          add: {block: math.calculate, with: {op: add}, from: {a: walk.item, b: {source: ten.value, static: false}}}
        outputs: {all: {source: add.result, collect: true}}
        """,
        {"all": [11]},
    ),
    "a default is not a new value": (
        """
        nodes:
          no: {block: flow.if, with: {left: 1, op: "==", right: 2}}
          join: {block: flow.value, with: {value: x}, from: {value: {source: no.then, optional: true}}}
        outputs: {joined: join.value}
        """,
        {},
    ),
    "values stuck at a node that cannot fire keep no wire open": (
        """
        nodes:
          three: {block: flow.iterate, with: {items: [1, 2, 3]}}
          one: {block: flow.iterate, with: {items: [10]}}
          add: {block: math.calculate, with: {op: add}, from: {a: three.item, b: one.item}}
          all: {block: flow.value, from: {value: {source: add.result, collect: true}}}
        outputs: {all: all.value}
        """,
        {"all": [11]},
    ),
    "a collect waits for a loop upstream of it": (
        """
        nodes:
          seed: {block: flow.value, with: {value: 0}}
          next: {block: math.calculate, with: {op: add, b: 1}, from: {a: [seed.value, more.then]}}
          more: {block: flow.if, with: {op: "<", right: 4}, from: {left: next.result}}
          all: {block: flow.value, from: {value: {source: next.result, collect: true}}}
        outputs: {all: all.value}
        """,
        {"all": [1, 2, 3, 4]},
    ),
    "an empty stream collects to an empty list": (
        """
        nodes:
          walk: {block: flow.iterate, with: {items: []}}
          all: {block: flow.value, from: {value: {source: walk.item, collect: true}}}
        outputs: {all: all.value, last: walk.item}
        """,
        {"all": []},
    ),
    "a missing path gives an optional wire its default, and a skipping wire or an output nothing": (
        """
        nodes:
          walk: {block: flow.iterate, with: {items: [{a: 1}, {}, {a: null}]}}
          lenient: {block: flow.value, with: {value: none}, from: {value: {source: walk.item.a, optional: true}}}
          picky: {block: flow.value, from: {value: {source: walk.item.a, missing: skip}}}
        outputs:
          lenient: {source: lenient.value, collect: true}
          picky: {source: picky.value, collect: true}
          direct: {source: walk.item.a, collect: true}
          absent: walk.item.b
        """,
        {"lenient": [1, "none", None], "picky": [1, None], "direct": [1, None]},
    ),
    "shorter paths are laid first, whatever their order in the file": (
        """
        nodes:
          whole: {block: flow.value, with: {value: {a: 1, list: [1, 2]}}}
          nine: {block: flow.value, with: {value: 9}}
          mix: {block: flow.value, with: {value: {gone: 1}}, from: {value.list.1: nine.value, value: whole.value}}
        outputs: {mix: mix.value, whole: whole.value}
        """,
        {"mix": {"a": 1, "list": [1, 9]}, "whole": {"a": 1, "list": [1, 2]}},
    ),
    "after takes a pin or a node, and a handled failure is not a successful end": (
        """
        nodes:
          bad: {block: flow.fail}
          on_error: {block: flow.value, with: {value: 1}, after: bad.error}
          on_success: {block: flow.value, with: {value: 2}, after: [bad]}
        outputs: {on_error: on_error.value, on_success: on_success.value}
        """,
        {"on_error": 1},
    ),
    "each of nothing gives nothing": (
        """
        nodes: {all: {block: flow.each, with: {items: [], graph: sub}}}
        outputs: {results: all.results, failures: all.failures}
        graphs: {sub: {nodes: {x: {block: flow.value}}}}
        """,
        {"results": [], "failures": []},
    ),
    "a sub-graph can call itself": (
        """
        nodes: {top: {block: flow.call, with: {graph: sum, inputs: {n: 4}}}}
        outputs: {sum: top.outputs.sum}
        graphs:
          sum:
            inputs: {n: integer}
            nodes:
              more: {block: flow.if, with: {op: ">", right: 0}, from: {left: inputs.n}}
              less: {block: math.calculate, with: {op: subtract, b: 1}, from: {a: more.then}}
              rest: {block: flow.call, with: {graph: sum}, from: {inputs.n: less.result}}
              add: {block: math.calculate, with: {op: add}, from: {a: inputs.n, b: rest.outputs.sum}}
            outputs: {sum: [more.else, add.result]}
        """,
        {"sum": 10},
    ),
}


@pytest.mark.parametrize(("text", "outputs"), RULES.values(), ids=RULES)
def test_rule(text, outputs):
    for result in outcomes(text):
        assert (result.status, result.outputs) == ("completed", outputs)


def test_on_error_continue_lists_the_error_and_goes_on():
    for result in outcomes("""
        settings: {on_error: continue}
        nodes:
          walk: {block: flow.iterate, with: {items: [1, 0, 2]}}
          divide: {block: math.calculate, with: {op: divide, a: 2}, from: {b: walk.item}}
        outputs: {all: {source: divide.result, collect: true}}
    """):
        assert (result.status, result.outputs) == ("completed", {"all": [2, 1]})
        assert [(error.code, error.node) for error in result.errors] == [("division-by-zero", "divide")]


def test_a_failed_run_keeps_its_outputs_so_far_and_withdraws_its_waits():
    for result in outcomes("""
        nodes:
          first: {block: flow.value, with: {value: kept}}
          forever: {block: flow.wait, with: {signal: never}}
          bad: {block: flow.fail, after: [first]}
        outputs: {first: first.value, never: forever.payload}
    """):
        assert (result.status, result.outputs) == ("failed", {"first": "kept"})


def test_max_steps_counts_the_steps_of_one_scope():
    text = """
        settings: {max_steps: 2}
        nodes: {all: {block: flow.each, with: {items: [1, 2, 3], graph: sub}}}
        graphs: {sub: {nodes: {a: {block: flow.value}, b: {block: flow.value}%s}}}
    """
    assert simulate(graph(text % "")).status == "completed"
    assert [error.code for error in simulate(graph(text % ", c: {block: flow.value}")).errors] == ["step-limit"]


def test_endless_recursion_stops_at_the_depth_limit():
    result = simulate(
        graph("""
        nodes: {go: {block: flow.call, with: {graph: again}}}
        graphs: {again: {nodes: {go: {block: flow.call, with: {graph: again}}}}}
    """)
    )
    assert [error.code for error in result.errors] == ["depth-limit"]


def test_a_sub_graph_checks_the_types_of_its_inputs():
    result = simulate(
        graph("""
        nodes: {all: {block: flow.each, with: {items: [1, two], graph: sub, on_item_error: skip}}}
        outputs: {done: all.results, why: all.failures.0.error.message}
        graphs: {sub: {inputs: {item: number, index: integer}, nodes: {}, outputs: {at: inputs.index}}}
    """)
    )
    assert result.outputs == {"done": [{"at": 0}], "why": 'The input "item" cannot be "two".'}


def test_undo_runs_newest_first_and_goes_on_past_one_that_fails():
    for result in outcomes("""
        nodes:
          a: {block: flow.value, undo: {block: flow.value}}
          sub: {block: flow.call, with: {graph: sub}, after: a}
          c: {block: flow.value, after: sub, undo: {block: flow.fail, with: {message: stuck}}}
          bad: {block: flow.fail, after: c, undo: {block: flow.value}}
        graphs: {sub: {nodes: {b: {block: flow.value, undo: {block: flow.value}}}}}
    """):
        assert started(result)[-3:] == ["c:1:undo", "sub:1.b:1:undo", "a:1:undo"]
        assert [(error.code, error.node) for error in result.errors] == [("failed", "bad"), ("undo-failed", "c")]


def test_a_failed_sub_graph_undoes_only_its_own_steps_when_its_caller_handles_it():
    for result in outcomes("""
        nodes:
          a: {block: flow.value, undo: {block: flow.value}}
          sub: {block: flow.call, with: {graph: sub}, after: a}
        outputs: {why: sub.error}
        graphs:
          sub:
            nodes:
              b: {block: flow.value, undo: {block: flow.value}}
              bad: {block: flow.fail, with: {message: No stock.}, after: b}
    """):
        assert [step for step in started(result) if step.endswith("undo")] == ["sub:1.b:1:undo"]
        assert result.outputs == {"why": {"code": "failed", "message": "No stock. (in sub, node bad)", "node": "sub"}}
