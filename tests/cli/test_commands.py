import json
import os
import re
import subprocess
import sys

import pytest

from perdure.client.api import Api
from tests.support.stack import ROOT, eventually, graph, perdure
from tests.support.standin import Reply
from tests.support.terminal import at_terminal

EXPENSES = ROOT / "examples/expenses.yaml"
ASK = graph("""
    nodes: {ask: {block: human.approve, with: {title: "Pay?\\e[2J", data: {to: "007", amount: 50}, editable: true}}}
    outputs: {approved: ask.approved, rejected: ask.rejected, comment: ask.comment}
""")


@pytest.fixture
def file(tmp_path):
    def write(content, name="graph.json", encoding="utf-8"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return tmp_path / name

    return write


@pytest.fixture
def no_stack(tmp_path):
    """The environment of a user with no installation, who must still have none afterwards."""
    yield os.environ | {"PERDURE_HOME": str(tmp_path / "home")}
    assert not (tmp_path / "home").exists()


def test_the_expenses_example_prints_its_report_with_progress_and_a_link(stack, ada):
    result = ada.cli("run", EXPENSES)

    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "Expense report: 8 checked, 3 against policy")
    assert re.findall(r"\d  (\D+)\n", result.stdout)[:2] == ["over the limit", "category not covered"]
    assert re.findall(r"To \w+ +([\d.]+)", result.stdout) == ["502.50", "1502.00"]
    assert ("read: completed" in result.stderr, f"Temporal: {stack.status.temporal_ui}/" in result.stderr) == (
        True,
        True,
    )


def test_a_stored_graph_runs_by_name_on_the_users_own_file(ada, file):
    assert ada.cli("graph", "save", EXPENSES).stdout == "expenses@1\n"
    own = file("Date;Employee;Category;Amount;Receipt\n24.12.2026;E-1;Gifts;12,50;no\n", "mine.csv", "utf-16")
    result = ada.cli("run", "expenses@1", "-i", f"expenses={own}", "--json")

    assert "12.50  category not covered" in json.loads(result.stdout)["outputs"]["report"]
    assert ada.cli("run", "expenses").returncode == 2


def test_inputs_are_read_by_their_declared_types(ada, file):
    document = graph("inputs: {s: string, n: number, b: boolean, l: list, a: any, o: object}\nnodes: {}")
    inputs = file("o: {k: no}\r\nn: 1\r\n", "inputs.yaml", "utf-16")
    pairs = ["s=007 {{ x }}=y", "n=2.5", "b=true", "l=[a, 1]", "a=text: not yaml"]
    result = ada.cli(
        "run", file(document), "--inputs", inputs, "--json", *(part for pair in pairs for part in ("-i", pair))
    )

    expected = {"s": "007 {{ x }}=y", "n": 2.5, "b": True, "l": ["a", 1], "a": "text: not yaml", "o": {"k": "no"}}
    assert json.loads(result.stdout)["inputs"] == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.yaml"], "missing.yaml cannot be read"),
        ([EXPENSES, "-i", "limit=lots"], 'The input "limit" cannot be "lots"'),
        ([EXPENSES, "-i", "limt=1"], 'Did you mean "limit"'),
        ([EXPENSES, "-i", "limit"], "KEY=VALUE"),
        ([EXPENSES, "-i", "expenses=nowhere.csv"], "nowhere.csv cannot be read"),
        ([EXPENSES, "--budget", "nan"], "--budget"),
        ([ROOT / "examples/refund.yaml"], "-i NAME=VALUE"),
        ([ROOT / "LICENSE"], "problem"),
    ],
    ids=range(8),
)
def test_bad_input_exits_2_before_anything_is_started(no_stack, arguments, cause):
    result = perdure("run", *arguments, env=no_stack)

    assert (result.returncode, cause in result.stderr, result.stdout) == (2, True, ""), result.stderr


def test_a_graph_cannot_help_itself_to_files_outside_its_folder(no_stack, file):
    result = perdure(
        "run", file(graph("inputs: {f: {type: file, default: $path}}\nnodes: {}", path=str(EXPENSES))), env=no_stack
    )

    assert (result.returncode, "outside the graph's folder" in result.stderr) == (2, True)


def test_check_needs_no_server_and_exits_2_only_on_errors(no_stack, file):
    broken = perdure("check", file("format: 1\nname: x\nnodes:\n  a: {block: flow.valu}\n", "a.yaml"), env=no_stack)
    warned = perdure("check", "--json", file(graph("nodes: {}\ntriggers: [x]")), env=no_stack)

    assert broken.returncode == 2
    assert (
        'has 1 problem:\n  line 4, nodes.a.block: There is no block "flow.valu". [unknown-block]\n    Did you mean'
        in broken.stdout
    )
    [problem] = json.loads(warned.stdout)["problems"]
    assert (warned.returncode, problem["severity"], set(problem)) == (
        0,
        "warning",
        {"severity", "code", "path", "line", "message", "hint"},
    )


def test_help_imports_nothing_heavy():
    script = "import sys, perdure.cli; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )

    assert not loaded & {"pydantic", "temporalio", "sqlalchemy", "httpx2", "rich", "yaml", "psutil"}


def test_without_a_terminal_a_waiting_run_exits_3_and_is_approved_by_command(ada, file):
    waiting = ada.cli("run", file(ASK), "--json")
    run = json.loads(waiting.stdout)
    assert (waiting.returncode, run["status"], f"perdure approve {run['id'][:8]}" in waiting.stderr) == (
        3,
        "waiting",
        True,
    )
    assert "Pay?\\u001b[2J" in ada.cli("approvals").stdout
    assert ada.cli("approve", run["id"], "--set", "amout=1").returncode == 2

    assert ada.cli("approve", run["id"][:8], "--set", "amount=40", "--set", "to=008", "-m", "ok").returncode == 0
    assert ada.wait(run)["outputs"] == {"approved": {"to": "008", "amount": 40}, "comment": "ok"}
    late = ada.cli("reject", run["id"])
    assert (late.returncode, "already approved, with edited data, by ada" in late.stderr) == (1, True)


def test_with_wait_it_follows_the_run_through_a_restart_to_its_end(stack, ada, file):
    command = [sys.executable, "-m", "perdure", "run", file(ASK), "--wait", "--json"]
    with subprocess.Popen(
        command, env=ada.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        [approval] = eventually(lambda: list(ada.items("/approvals")))
        stack.kill("server")
        ada.decide(approval, False)
        output = process.communicate(timeout=100)[0]

    assert (process.returncode, "rejected" in json.loads(output)["outputs"]) == (0, True)


def test_at_a_terminal_it_asks_and_takes_an_edit(ada, file):
    dialogue = [("ater? ", "e"), ("VALUE): ", "amount=40"), ("ater? ", "a")]
    screen, output = at_terminal(["run", file(ASK), "--json"], ada.env, dialogue)

    assert json.loads(output)["outputs"]["approved"] == {"to": "007", "amount": 40}
    assert ('"amount": 50' in screen, "\x1b[2J" in screen) == (True, False)


def test_a_run_is_steered_from_failure_to_success_by_commands(ada, file, standin):
    document = graph(
        """
        nodes:
          go: {block: flow.wait, with: {signal: go}}
          pay: {block: http.request, credential: shop, with: {method: POST, url: $url}, from: {body: go.payload}}
        outputs: {body: pay.body}
    """,
        url=standin.on("/pay", Reply(500), "paid"),
    )
    refused = ada.cli("run", file(document))
    assert (refused.returncode, "perdure credential set shop --provider http --host HOST" in refused.stderr) == (
        2,
        True,
    )
    assert ada.cli("credential", "set", "shop", "--host", "127.0.0.1", input="shop-key\r\n").returncode == 0
    run = {"id": ada.cli("run", file(document), "--detach").stdout.strip()}

    for command in (["pause"], ["budget", "5"], ["signal", "go", '{"n": 1}'], ["resume"]):
        assert ada.cli(command[0], run["id"], *command[1:]).returncode == 0
    ada.waiting(run, "outcome_unknown")
    assert f"perdure resolve {run['id'][:8]} pay:1" in ada.cli("show", run["id"]).stdout
    ada.cli("resolve", run["id"], "pay:1", "fail")
    ada.ended(run)
    retried = ada.cli("retry", run["id"], "--from", "pay", "--with", 'body={"n": 2}')

    assert (retried.returncode, retried.stdout) == (0, "paid\n")
    assert [(call.json, call.headers["authorization"]) for call in standin.calls()] == [
        ({"n": n}, "Bearer shop-key") for n in (1, 2)
    ]
    assert [line.split()[2] for line in ada.cli("runs").stdout.splitlines()[1:]] == ["completed", "failed"]


def test_failed_and_cancelled_runs_exit_1(ada, file):
    failed = ada.cli("run", file(graph("nodes: {bad: {block: flow.fail, with: {message: No stock.}}}")))
    assert (failed.returncode, "Error in bad: No stock. [failed]" in failed.stderr) == (1, True)

    assert json.loads(ada.cli("cancel", ada.run(ASK)["id"], "--json").stdout)["status"] == "cancelled"


def test_the_workspace_commands(ada):
    for command in (["credits", "grant", "5"], ["credits", "overage", "1.5"], ["price", "compatible/m", "1", "2"]):
        assert ada.cli(*command).returncode == 0
    key = ada.cli("member", "add", "bo").stdout.strip()
    remote = {"PERDURE_URL": ada.url, "PERDURE_API_KEY": key, "PERDURE_HOME": "/nonexistent"}

    assert (
        perdure("credits", env=os.environ | remote).stdout
        == "Balance 5, held 0, spent 0. The balance may go below zero by at most 1.5.\n"
    )
    assert "needs the role owner" in perdure("credits", "grant", "5", env=os.environ | remote).stderr
    assert ada.cli("credits", "ledger").stdout.splitlines()[1].split()[3:] == ["grant", "5"]
    assert ada.cli("credits", "overage").returncode == 2
    assert [line.split()[:2] for line in ada.cli("member", "list").stdout.splitlines()[1:]] == [
        ["ada", "owner"],
        ["bo", "approver"],
    ]
    assert ada.get("/prices")["items"] == [{"model": "compatible/m", "input": 1, "output": 2}]


def test_status_and_token_open_the_api(stack):
    status = json.loads(perdure("status", "--json", env=stack.env).stdout)

    assert all(status[name] for name in ("url", "temporal_address", "temporal_ui", "database_url"))
    assert all(status["pids"][name] for name in ("server", "temporal", "postgres", "vault"))
    assert Api(status["url"], perdure("token", env=stack.env).stdout.strip()).get("/members")["items"] == [
        {"name": "owner", "role": "owner", "signs_in": True}
    ]
