import gc

import pytest

pytest.register_assert_rewrite("tests.support")

from perdure.testing import ModelServer  # noqa: E402
from tests.support import histories  # noqa: E402
from tests.support.agents import model_for  # noqa: E402
from tests.support.blocks import Bench  # noqa: E402
from tests.support.stack import Stack  # noqa: E402
from tests.support.standin import StandIn  # noqa: E402

LONGEST = ("test_scale.py", "test_chaos.py", "test_history.py", "test_first_start.py")


def pytest_addoption(parser):
    parser.addoption(
        "--record-histories", action="store_true", help="Store marked tests' histories that are not stored yet."
    )
    parser.addoption("--real-model", action="store_true", help="Run only the tests against a real local model.")


def pytest_ignore_collect(collection_path, config):
    real = collection_path.parent.name == "real_model"
    return True if collection_path.name.startswith("test_") and real != config.getoption("--real-model") else None


def pytest_collection_modifyitems(items):
    """The longest files go first, so that none is left to run alone at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    gc.set_threshold(100_000)
    gc.freeze()


@pytest.fixture(scope="session")
def shared_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("home"))
    try:
        yield stack
    finally:
        stack.installation.down()


@pytest.fixture
def stack(shared_stack):
    """Real Temporal, PostgreSQL and Vault, and the server, shared by all tests."""
    shared_stack.up()
    return shared_stack


@pytest.fixture
def ada(stack, request):
    """The owner of a workspace that no other test uses."""
    user = stack.user()
    yield user
    if mark := request.node.get_closest_marker("history"):
        histories.replay_runs(stack, user, mark.args[0], record=request.config.getoption("--record-histories"))
    user.close()


@pytest.fixture
def standin():
    server = StandIn()
    yield server
    server.close()


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def model(ada):
    with model_for(ada) as server:
        yield server


@pytest.fixture
async def run():
    """Runs a block by itself."""
    bench = Bench()
    yield bench
    await bench.network.close()
    await bench.confined.close()
