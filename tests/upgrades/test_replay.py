import json

import pytest
from temporalio.workflow import NondeterminismError

from tests.support.histories import FOLDER, load, replay
from tests.support.stack import graph, perdure

STORED = sorted(FOLDER.glob("*.json.gz"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name.partition(".")[0])
def test_a_stored_history_replays(path):
    replay(load(path))


def test_replay_notices_a_change_of_behaviour(monkeypatch):
    monkeypatch.setattr("perdure.workflows.messages.STEP", "renamed")

    with pytest.raises(NondeterminismError):
        replay(load(FOLDER / "refund-1.json.gz"))


def test_doctor_replays_live_runs_and_reports_a_block_that_the_new_build_lacks(stack, ada):
    run = ada.run(graph("nodes: {ask: {block: human.approve}, later: {block: acme.hang, after: ask}}"))
    try:
        healthy = ada.cli("doctor", "--json")
        without_plugin = perdure("doctor", env=stack.env | {"PYTHONPATH": ""})
    finally:
        ada.act(run, "cancel")

    findings = {finding["check"]: finding for finding in json.loads(healthy.stdout)["findings"]}
    assert (healthy.returncode, set(findings)) == (0, {"postgres", "vault", "temporal", "blocks", "replay"})
    assert int(findings["replay"]["detail"].rpartition(" ")[2]) >= 1
    assert without_plugin.returncode == 1
    assert f"needs the block acme.hang, which is not installed. Runs: {run['id']}" in without_plugin.stdout


def test_doctor_reports_a_live_run_that_this_build_would_break(stack, ada, changed_build):
    run = ada.run(graph("nodes: {ask: {block: human.approve}}"))
    result = perdure(
        "doctor", **changed_build("workflows/messages.py", '"step", "burst"', '"renamed", "burst"', stack.env)
    )

    assert result.returncode == 1
    assert f"Run {run['id']} does not replay" in result.stdout


def test_doctor_names_a_service_that_is_down(stack):
    with stack.frozen("supervisor"):
        stack.kill("vault", wait=False)
        result = perdure("doctor", env=stack.env)

    assert (result.returncode, "vault     FAILED  Vault cannot be reached." in result.stdout) == (1, True)
