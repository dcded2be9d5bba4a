"""Perdure as a package, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.stack import ROOT

UV = shutil.which("uv") or ROOT / ".tools/bin/uv"


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_graph_from_nothing(tmp_path, source):
    # A repository of the working tree as it is, so that this tests uncommitted changes too.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    if source == "wheel":
        sh(UV, "build", "--out-dir", tmp_path / "dist", cwd=repository)
        [package] = tmp_path.glob("dist/*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.test", "commit", "-m", "t"],
        ):
            sh("git", *command, cwd=repository)
        package = f"git+{repository.as_uri()}"
    sh(UV, "venv", "--python", sys.executable, tmp_path / "venv", cwd=tmp_path)
    sh(
        UV,
        "pip",
        "install",
        "--python",
        tmp_path / "venv",
        "--constraint",
        ROOT / "requirements.lock",
        package,
        cwd=tmp_path,
    )
    shutil.move(repository / "examples", tmp_path / "mine")
    shutil.rmtree(repository)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    options = {"cwd": tmp_path / "mine", "env": env | {"PERDURE_HOME": str(tmp_path / "home")}}
    try:
        run = json.loads(sh(tmp_path / "venv/bin/perdure", "run", "expenses.yaml", "--json", **options))
    finally:
        sh(tmp_path / "venv/bin/perdure", "down", **options)

    assert run["outputs"]["report"].startswith("Expense report: 8 checked")
