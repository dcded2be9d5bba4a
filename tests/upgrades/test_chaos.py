import json
import os
import shutil

from tests.support.stack import perdure


def test_the_promises_hold_through_a_short_trial():
    result = perdure("chaos", "--runs", 24, "--kills", 6, "--json")
    report = json.loads(result.stdout)

    assert ([lines for lines in report["breaches"].values() if lines], result.returncode) == ([], 0)
    assert set(report["killed"]) == {"server", "temporal", "postgres", "vault"}
    assert report["figures"]["unknown outcomes resolved"] >= 1
    assert report["figures"]["payment requests"] > report["figures"]["payments"]


def test_a_trial_fails_when_the_guards_are_removed(changed_build):
    changed_build("activities/step.py", 'if row.maybe_done and row.effect == "once":', "if False:", os.environ)
    build = changed_build("store/ledger.py", "    if run.held:\n", "    if False:\n", os.environ)
    result = perdure("chaos", "--runs", 12, "--kills", 3, "--json", **build)
    report = json.loads(result.stdout)
    shutil.rmtree(report["kept"])

    broken = {promise for promise, lines in report["breaches"].items() if lines}
    assert (result.returncode, broken >= {"no once effect is repeated or lost", "no hold is left"}) == (1, True)
