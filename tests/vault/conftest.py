import hvac
import pytest


@pytest.fixture
def root(stack):
    """The shared stack's Vault, as its operator."""
    return hvac.Client(stack.status.vault_url, stack.installation.vault_root_token())
