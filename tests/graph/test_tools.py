import pytest

from perdure.blocks.registry import installed
from perdure.errors import Invalid
from perdure.graph.compiler import compile_graph
from perdure.graph.reading import Document
from tests.support.stack import graph

AGENT = "block: ai.agent, with: {model: ollama/x, prompt: Go}"
GET = "block: http.request, with: {url: 'https://a.test', body: {order: 1}}"


@pytest.mark.parametrize(
    ("nodes", "code", "path"),
    [
        (f"a: {{{AGENT}, tools: [a]}}", "dead-cycle", "nodes.a.tools"),
        (f"a: {{{AGENT}, tools: [b]}}, b: {{{AGENT}, tools: [a]}}", "dead-cycle", "nodes.a.tools"),
        (f"a: {{{AGENT}, tools: [t], after: t}}, t: {{{GET}}}", "dead-cycle", "nodes.a"),
        (f"a: {{{AGENT}, tools: [t]}}, t: {{{GET}, after: a}}", "dead-cycle", "nodes.a"),
        (f"a: {{{AGENT}, tools: [größe]}}, größe: {{{GET}}}", "invalid-name", "nodes.a.tools[0]"),
        (
            f"a: {{{AGENT}, tools: [t]}}, t: {{{GET}, parameters: {{url: string}}}}",
            "duplicate-key",
            "nodes.t.parameters.url",
        ),
        (
            f"a: {{{AGENT}, tools: [t]}}, t: {{{GET}, parameters: {{body: any}}}}",
            "duplicate-key",
            "nodes.t.parameters.body",
        ),
        (
            f"a: {{{AGENT}, tools: [t]}}, t: {{{GET}, parameters: {{bdy: any}}}}",
            "unknown-pin",
            "nodes.t.parameters.bdy",
        ),
        (f"a: {{{AGENT}, tools: [t]}}, t: {{block: http.request, parameters: {{}}}}", "missing-input", "nodes.t"),
        (f"t: {{{GET}, parameters: {{query: object}}}}", "invalid-value", "nodes.t.parameters"),
        (f"t: {{{GET}, tools: [u]}}, u: {{{GET}}}", "invalid-value", "nodes.t.tools"),
        (f"t: {{{GET}, undo: {{{AGENT}}}}}", "invalid-undo", "nodes.t.undo.block"),
        (f"t: {{{GET}, sample: {{status: ok}}}}", "invalid-value", "nodes.t.sample.status"),
        (f"t: {{{GET}, sample: {{bdy: 1}}}}", "invalid-value", "nodes.t.sample.bdy"),
        ("t: {block: ai.turn, with: {model: ollama/x}}", "unknown-block", "nodes.t.block"),
    ],
)
def test_a_mistake_with_tools_or_samples_is_named_with_its_place(nodes, code, path):
    with pytest.raises(Invalid) as caught:
        compile_graph(Document(graph(f"nodes: {{{nodes}}}")), installed())

    assert [(problem.code, problem.path) for problem in caught.value.problems] == [(code, path)]
