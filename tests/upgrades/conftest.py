import os
import shutil

import pytest

from tests.support.stack import ROOT


@pytest.fixture
def changed_build(tmp_path):
    """Changes a line in a copy of the package, and gives the options that make a command run that copy."""
    shutil.copytree(ROOT / "perdure", tmp_path / "perdure")

    def change(file, old, new, env):
        path = tmp_path / "perdure" / file
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))
        paths = filter(None, (str(tmp_path), env.get("PYTHONPATH")))
        return {"cwd": tmp_path, "env": {**env, "PYTHONPATH": os.pathsep.join(paths)}}

    return change
