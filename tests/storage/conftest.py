import asyncio
from dataclasses import replace
from uuid import UUID

import pytest

from perdure.server.connect import connected
from perdure.settings import Settings
from tests.support.stack import graph


@pytest.fixture
def settings(stack):
    return replace(Settings.from_env(stack.installation.server_env()), owner_key=None)


@pytest.fixture
async def platform(settings):
    async with connected(settings) as made:
        yield made


@pytest.fixture
async def run_id(ada):
    """A run of Ada's that waits, for services to act on behalf of."""
    run = await asyncio.to_thread(ada.start, graph("nodes: {wait: {block: flow.wait, with: {signal: go}}}"))
    yield UUID(run["id"])
    ada.act(run, "cancel")
