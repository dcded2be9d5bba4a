import json

import pytest

from perdure.errors import Invalid
from perdure.graph.reading import MAX_BYTES, read
from tests.support.stack import ROOT

TEXT = (ROOT / "examples/expenses.yaml").read_text() + "layout: {note: Zoë 👩‍🔧}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_encodings_and_line_ends_change_nothing(encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == read(TEXT.encode())


def test_scalars_follow_yaml_1_2():
    text = b"[no, on, y, 2026-01-31, 1:30, 007, 1_000, '1', !!str 2, 1e3, -.5, 0x1f, True, ~, a: , {on: 1, 2: 3}]"
    texts = ["no", "on", "y", "2026-01-31", "1:30", "007", "1_000", "1", "2"]

    assert read(text).data == [*texts, 1000.0, -0.5, 31, True, None, {"a": None}, {"on": 1, "2": 3}]


@pytest.mark.parametrize("options", [{}, {"indent": "\t"}, {"ensure_ascii": False}])
def test_any_json_reads_as_json(options):
    value = {"emoji 😀": "a\u2028b\x85c\x7f\0", "k" * 2000: [1e100, -0.0, 10**30, "no", None], "<<": {"a": 1}, "": {}}

    assert read(json.dumps(value, **options).encode()).data == value


def test_aliases_and_merges_work_and_an_override_is_no_duplicate():
    document = read(b"base: &b {x: 1, y: 2}\nmore: {<<: *b, y: 3}\nsame: *b")

    assert (document.data["more"], document.data["same"], document.problems) == ({"x": 1, "y": 3}, {"x": 1, "y": 2}, [])


@pytest.mark.parametrize("text", [b"a:\n  b: 1\n  b: 2\n", b'{"a": {\n"b": 1,\n"b": 2}}'])
def test_a_duplicate_key_is_reported_with_both_lines(text):
    [problem] = read(text).problems

    assert (problem.code, problem.path, problem.line, "line 2" in problem.message) == ("duplicate-key", "a.b", 3, True)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
REFUSED = {
    "too large": (b"#" * (MAX_BYTES + 1), "too-large", None),
    "alias bomb": (BOMB.encode(), "too-large", 6),
    "text bomb": (b"a: &a " + b"x" * 100_000 + b"\nb: [" + b"*a, " * 100 + b"]", "too-large", 2),
    "deep": (b"[" * 1_000_000, "too-deep", 1),
    "deep JSON": (b"[" * 500 + b"]" * 500, "too-deep", 1),
    "recursive alias": (b"a: &a [*a]", "syntax", 1),
    "tag": (b"a: 1\nb: !!python/object/apply:os.getcwd []", "syntax", 2),
    "tab": (b"a:\n\tb: 1", "syntax", 2),
    "bare template": (b"a: {{ name }}", "syntax", 1),
    "two documents": (b"a: 1\n---\nb: 2", "syntax", 3),
    "Latin-1": (b"a: 1\nb: caf\xe9", "encoding", 2),
    "control character": (b"a: 1\nb: \x01", "syntax", 2),
    "infinity": (b"a: .inf", "invalid-value", 1),
    "overflow": (b'{"a": 1e999}', "invalid-value", 1),
    "endless integer": (b"a: " + b"9" * 5000, "invalid-value", 1),
    "half an emoji": (b'{"a": "\\ud83d"}', "invalid-value", 1),
}


@pytest.mark.parametrize(("content", "code", "line"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_is_refused_with_cause_and_fix(content, code, line):
    with pytest.raises(Invalid) as refusal:
        read(content)

    [problem] = refusal.value.problems
    assert (problem.code, problem.line, bool(problem.hint)) == (code, line, True)
