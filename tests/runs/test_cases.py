import pytest

from tests.support.cases import CASES, check


@pytest.mark.parametrize("case", CASES)
def test_case_on_the_real_stack(ada, case):
    run = ada.run(case["graph"], case.get("inputs"))

    codes = [error["code"] for error in run["errors"]]
    check(
        case["expect"],
        status=run["status"],
        outputs=run["outputs"],
        skipped=run["skipped"],
        errors=codes,
        warnings=run["warnings"],
    )
    assert [step["node"] for step in ada.steps(run, status="skipped")] == run["skipped"]
    assert not ada.steps(run, status="running") + ada.steps(run, status="waiting")
