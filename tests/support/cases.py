"""The files in tests/cases: each is a graph, its inputs, and what to expect of its run."""

from pathlib import Path

import pytest

from perdure.graph.reading import read

CASES = [
    pytest.param(read(path.read_bytes()).data, id=path.stem)
    for path in sorted(Path(__file__).parents[1].glob("cases/*.yaml"))
]


def check(expect, *, status, outputs, skipped, errors, warnings):
    assert status == expect["status"]
    assert outputs == expect.get("outputs", outputs)
    assert set(expect.get("skipped", ())) <= set(skipped)
    assert set(expect.get("errors", ())) <= set(errors)
    assert bool(warnings) == expect.get("warnings", False)
