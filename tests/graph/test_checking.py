import copy
import json
import random

import pytest

from perdure.blocks.registry import installed
from perdure.errors import Invalid
from perdure.graph import paths
from perdure.graph.compiler import compile_graph
from perdure.graph.reading import Document, read
from tests.support.cases import CASES
from tests.support.stack import ROOT, graph


def problems(document):
    try:
        return compile_graph(document if isinstance(document, Document) else Document(document), installed()).warnings
    except Invalid as refusal:
        return refusal.problems


def test_every_problem_is_reported_at_once_with_line_path_and_hint():
    found = problems(
        read(b"""format: 1
name: broken
colour: red
inputs: {topic: strng, count: integer}
nodes:
  fetch:
    block: http.reqest
  text:
    block: text.template
    with: {template: "{{ a }}", valeus: {}}
    retry: {attempts: 0}
  add:
    block: math.calculate
    with: {op: add, op: add}
    from: {a: text.text}
  last:
    block: flow.value
    form: {value: add.result}
  ping: {block: flow.value, from: {value: pong.value}}
  pong: {block: flow.value, from: {value: ping.value}}
outputs:
  out: add.reslt
  fine: fetch.body
  also: inputs.topic
""")
    )

    assert [(p.line, p.code, p.path) for p in found] == [
        (3, "unknown-key", "colour"),
        (4, "invalid-value", "inputs.topic"),
        (7, "unknown-block", "nodes.fetch.block"),
        (10, "unknown-pin", "nodes.text.with.valeus"),
        (10, "unknown-name", "nodes.text.with.template"),
        (11, "invalid-value", "nodes.text.retry.attempts"),
        (12, "missing-input", "nodes.add"),
        (14, "duplicate-key", "nodes.add.with.op"),
        (15, "type-mismatch", "nodes.add.from.a"),
        (18, "unknown-key", "nodes.last.form"),
        (19, "dead-cycle", "nodes.ping"),
        (22, "unknown-pin", "outputs.out"),
    ]
    assert all(problem.hint for problem in found)
    suggested = [p.hint.split('"')[1] for p in found if p.hint.startswith("Did you mean")]
    assert suggested == ["http.request", "values", "from", "result"]


WALK = "w: {block: flow.iterate, with: {items: [1]}}"
KEEP = 'k: {block: flow.if, with: {op: ">", right: 0}, from: {left: w.item}}'
FINDINGS = [
    ("nodes: {inputs: {block: flow.value}}", "invalid-name"),
    ("nodes: {a.b: {block: flow.value}}", "invalid-name"),
    ("nodes: {a: flow.value}", "invalid-value"),
    ("nodes: {a: {with: {}}}", "missing-key"),
    ("nodes: {a: {block: flow.value, from: {value: b.value}}}", "unknown-node"),
    ("nodes: {a: {block: flow.value}, b: {block: flow.value, from: {value: a}}}", "unknown-pin"),
    ("nodes: {a: {block: flow.value, from: {value: inputs.x}}}", "unknown-pin"),
    ("nodes: {a: {block: flow.value}, b: {block: flow.value, from: {valu: a.value}}}", "unknown-pin"),
    ("nodes: {a: {block: flow.value}, b: {block: flow.value, from: {value: a..value}}}", "invalid-path"),
    ("nodes: {a: {block: flow.value}, b: {block: flow.value, from: {value.99999999: a.value}}}", "invalid-path"),
    (
        "nodes: {a: {block: flow.value}, b: {block: flow.value, from: {value.0: a.value, 'value[0]': a.value}}}",
        "duplicate-key",
    ),
    (
        "nodes: {a: {block: flow.value}, b: {block: flow.value, from: {value: {source: a.value, colect: true}}}}",
        "unknown-key",
    ),
    ("nodes: {a: {block: flow.value}}\noutputs: {o: a.error.nope}", "type-mismatch"),
    ("inputs: {s: string}\nnodes: {}\noutputs: {o: inputs.s.part}", "type-mismatch"),
    ("inputs: {s: string}\nnodes: {w: {block: flow.iterate, from: {items: inputs.s}}}", "type-mismatch"),
    (
        f"nodes: {{{WALK}, s: {{block: flow.sleep, from: {{duration: {{source: w.item, collect: true}}}}}}}}",
        "type-mismatch",
    ),
    ("inputs: {n: {type: number, default: ten}}\nnodes: {}", "invalid-value"),
    ("nodes: {s: {block: flow.sleep, with: {duration: 5}}}", "invalid-value"),
    ("nodes: {s: {block: flow.value, timeout: 0s}}", "invalid-value"),
    ("nodes: {s: {block: flow.value, credential: shop}}", "invalid-value"),
    ("nodes: {s: {block: flow.value, tools: [s]}}", "invalid-value"),
    ("nodes: {s: {block: human.approve, with: {approvers: [a], required: 2}}}", "invalid-value"),
    ("nodes: {g: {block: ai.generate, with: {model: gpt-5, prompt: x}}}", "invalid-value"),
    ("nodes: {g: {block: ai.extract, with: {model: openai/x, prompt: x}}}", "invalid-value"),
    ("nodes: {g: {block: http.request, with: {url: 'file:///etc/passwd'}}}", "invalid-value"),
    ("nodes: {t: {block: text.template, with: {template: '{{ a '}}}", "invalid-template"),
    ("nodes: {t: {block: text.template, with: {template: '{{ 1 | uper }}'}}}", "invalid-template"),
    ("nodes: {a: {block: flow.value, from: {value: {source: a.value, optional: true}}}}", "wire-on-cycle"),
    ("nodes: {a: {block: flow.value, after: a}}", "dead-cycle"),
    ("nodes: {c: {block: flow.call, with: {graph: nope}}}", "unknown-graph"),
    ("nodes: {c: {block: flow.call, with: {graph: g}}}\ngraphs: {g: {inputs: {x: any}, nodes: {}}}", "missing-input"),
    ("nodes: {c: {block: flow.call, with: {graph: g, inputs: {y: 1}}}}\ngraphs: {g: {nodes: {}}}", "unknown-input"),
    ("nodes: {}\ngraphs: {g: {nodes: {a: {block: nope.nope}}}}", "unknown-block"),
    (
        "nodes: {a: {block: flow.value}, b: {block: flow.value, undo: {block: flow.value, from: {value: a.value}}}}",
        "invalid-undo",
    ),
    (
        "nodes: {c: {block: flow.call, with: {graph: g}}}\noutputs: {o: c.outputs.totl}\ngraphs: {g: {nodes: {}}}",
        "unknown-pin",
    ),
    ("nodes: {m: {block: human.approve}, p: {block: flow.value, after: m}}", "after-any-decision"),
    ("nodes: {m: {block: human.approve}, p: {block: flow.value, after: m.approved}}", None),
    ("nodes: {g: {block: http.request, with: {url: 'https://a.test/{{ n }}'}}}", "not-a-template"),
    ('name: "Cafe\\u0301"\nnodes: {}', None),
    ("format: 2\nnodes: {}", "invalid-value"),
    ("nodes: {}\nsettings: {budget: -1}", "invalid-value"),
    ("nodes: {}\ntriggers: [{cron: '* * * * *'}]", "triggers-inactive"),
    (
        f"nodes: {{{WALK}, {KEEP}, j: {{block: flow.value, from: {{value.a: w.index, value.b: k.then}}}}}}",
        "unaligned-join",
    ),
    (
        f"nodes: {{{WALK}, {KEEP}, j: {{block: flow.value, from: {{value.a: w.index, value.b: [k.then, k.else]}}}}}}",
        None,
    ),
    (f"nodes: {{{WALK}, {KEEP}, j: {{block: flow.value, from: {{value.a: k.then.x, value.b: k.then.y}}}}}}", None),
    (
        f"nodes: {{{WALK}, v: {{block: flow.value, from: {{value: w.item}}}}, j: {{block: flow.value, from: {{value.a: w.index, value.b: v.value}}}}}}\noutputs: {{e: v.error}}",
        "unaligned-join",
    ),
    ("inputs: {Wind Speed: number}\nnodes: {}\noutputs: {Top Speed: 'inputs[\"Wind Speed\"]'}", None),
    (
        "inputs: {n: number}\nnodes: {g: {block: ai.generate, with: {model: openai/x, prompt: x}, from: {max_tokens: inputs.n}}}",
        None,
    ),
]


@pytest.mark.parametrize(("text", "code"), FINDINGS)
def test_one_fault_gives_one_problem(text, code):
    assert [problem.code for problem in problems(graph(text))] == [code] * bool(code)


@pytest.mark.parametrize("text", [b"", b"[]", b"just text", b"nodes: 3"])
def test_what_is_no_graph_is_refused(text):
    assert {problem.severity for problem in problems(read(text))} == {"error"}


def test_two_thousand_nodes_are_fine_and_one_more_is_not():
    nodes = {f"n{n}": {"block": "flow.value", "after": [f"n{n + 1}"] * (n < 1999)} for n in range(2000)}

    assert problems(graph("nodes: {}") | {"nodes": nodes}) == []
    assert [p.code for p in problems(graph("nodes: {}") | {"nodes": nodes | {"more": {}}})] == ["too-large"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_the_examples_have_no_problem(path):
    assert problems(read(path.read_bytes())) == []


@pytest.mark.parametrize("path", [("a", 0, "b"), ("a b", "0", 'x"y', "é.ü"), ("",), (7, "[", "a-b")])
def test_a_path_reads_back_from_how_it_is_shown(path):
    assert paths.parse(paths.show(path)) == path


JUNK = [
    None,
    True,
    -1,
    1.5,
    "",
    "inputs",
    "a.b[",
    "flow.each",
    [],
    [[]],
    [None, 1],
    {},
    {"source": 1},
    {"": {"": {}}},
    "\0",
]


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_graph_gets_problems_and_never_a_crash(seed):
    rng = random.Random(seed)
    samples = [case.values[0]["graph"] for case in CASES] + [
        read(p.read_bytes()).data for p in ROOT.glob("examples/*.yaml")
    ]
    refused = 0
    for _ in range(150):
        document = copy.deepcopy(rng.choice(samples))
        for _ in range(rng.randint(1, 4)):
            holder = document
            while isinstance(inner := holder[key := rng.choice(list(holder))], dict) and inner and rng.random() < 0.8:
                holder = inner
            key = rng.choice([key, key, "undo", "after", "approval", "retry", "from", "tools", "graph", "source"])
            holder[key] = copy.deepcopy(rng.choice([*JUNK, inner]))
        found = problems(read(json.dumps(document, indent=1).encode()))
        assert all(problem.line and problem.message and problem.hint for problem in found), (found, document)
        refused += bool(found)
    assert refused > 100
