import asyncio

import pytest

from perdure import BlockError


@pytest.mark.parametrize(
    ("a", "op", "b", "result"),
    [
        (0.1, "add", 0.2, 0.3),
        (19.99, "multiply", 3, 59.97),
        (1.5, "add", 1.5, 3),
        (10**20, "subtract", 1, 99999999999999999999),
        (1, "divide", 3, 1 / 3),
        (-7, "modulo", 3, 2),
        (2, "power", -2, 0.25),
        (9, "power", 0.5, 3),
        (1, "power", 10**18, 1),
    ],
)
async def test_maths(run, a, op, b, result):
    found = (await run("math.calculate", a=a, op=op, b=b))["result"]

    assert (found, type(found)) == (result, type(result))


@pytest.mark.parametrize(
    ("a", "op", "b", "code"),
    [
        (1, "divide", 0, "division-by-zero"),
        (1, "modulo", 0.0, "division-by-zero"),
        (0, "power", -1, "division-by-zero"),
        (9, "power", 10**12, "too-large"),
        (2**9000, "multiply", 2**9000, "too-large"),
        (-8, "power", 0.5, "invalid-input"),
        ("1", "add", 1, "invalid-input"),
        (True, "add", 1, "invalid-input"),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_maths_that_has_no_answer(run, a, op, b, code):
    with pytest.raises(BlockError) as failure:
        await run("math.calculate", a=a, op=op, b=b)

    assert failure.value.code == code


@pytest.mark.parametrize(
    ("left", "op", "right", "pin"),
    [
        (1, "==", 1.0, "then"),
        (1, "==", True, "else"),
        ([{"a": 0}], "!=", [{"a": False}], "then"),
        ("1", "==", 1, "else"),
        ("2026-01-02", "<=", "2026-01-10", "then"),
        ("tides", "contains", "ide", "then"),
        ([1, 2], "contains", True, "else"),
        ({"k": 1}, "contains", "k", "then"),
    ],
)
async def test_comparisons(run, left, op, right, pin):
    assert await run("flow.if", left=left, op=op, right=right) == {pin: left}


async def test_a_null_value_is_sent_in_place_of_left(run):
    assert await run("flow.if", left=1, op="==", right=1, value=None) == {"then": None}


@pytest.mark.parametrize("left", ["900", None, True])
async def test_an_amount_that_is_no_number_takes_neither_branch(run, left):
    with pytest.raises(BlockError, match='"left" and "right" cannot be compared'):
        await run("flow.if", left=left, op=">", right=20)


async def test_values_are_never_templates_and_nothing_is_escaped(run):
    values = {"text": "{{ 7 * 7 }} <b>&\r\n", "order": {"items": ["é"]}}
    filled = await run("text.template", template="{{ text }}|{{ order.items | tojson }}\n", values=values)

    assert filled == {"text": '{{ 7 * 7 }} <b>&\r\n|["é"]\n'}
    assert await run("text.template", template="{{ 7 * 7 }}", wired=["template"]) == {"text": "{{ 7 * 7 }}"}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ typo }}", "'typo' is undefined"),
        ("{{ [typo] }}", "'typo' is undefined"),
        ("{{ typo | tojson }}", "'typo' is undefined"),
        ("{{ row.typo }}", "typo"),
        ("{{ row.items }}", "is a method"),
        ("{{ row.__class__ }}", "unsafe"),
        ("{% include 'x' %}", "no loader"),
        ("{{ 'x' * 10**10 }}", "memory"),
    ],
)
async def test_a_template_that_cannot_be_filled_says_why(run, template, cause):
    with pytest.raises(BlockError, match=cause) as failure:
        await run("text.template", template=template, values={"row": {}})

    assert failure.value.code == "template-error"


async def test_an_endless_template_is_stopped_and_holds_up_no_other(run):
    endless = asyncio.create_task(run("text.template", template="{{ 9 ** (9 ** 9) }}"))
    await asyncio.sleep(0.2)

    assert await run("text.template", template="{{ 1 + 1 }}") == {"text": "2"}
    assert not endless.done()
    with pytest.raises(BlockError, match="more than 5 seconds"):
        await endless
