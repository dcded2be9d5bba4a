import pytest

from perdure.server.connect import connected
from perdure.settings import Settings


@pytest.fixture
async def platform(stack):
    """The services as a second process would have them, without a worker."""
    async with connected(Settings.from_env(stack.installation.server_env())) as platform:
        yield platform
