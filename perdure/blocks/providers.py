"""Outside services: how a block signs in to one, what a call costs, and how its client is made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Self

import httpx2


@dataclass(frozen=True)
class Credential:
    """A stored credential, as it is handed to one attempt of one step."""

    name: str
    provider: str
    api_key: str = field(default="", repr=False)
    base_url: str | None = None
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class OAuth:
    authorize_url: str
    token_url: str
    scopes: tuple[str, ...]


@dataclass(frozen=True)
class Provider:
    name: str
    key_variable: str | None = None
    oauth: OAuth | None = None
    base_cost: Decimal = Decimal(0)
    client: Callable[[Credential, httpx2.AsyncClient], Any] | None = None
    needs: frozenset[str] = frozenset()
    """The fields that a credential for it must have. With none, its blocks need no credential."""
    only_if_named: bool = False
    """A node uses a credential of this provider only if it names one."""


class ProviderBuilder:
    """`ProviderBuilder("websearch").with_api_key("WEBSEARCH_API_KEY").with_base_cost(credits=2).build()`"""

    def __init__(self, name: str) -> None:
        self._provider = Provider(name)

    def with_api_key(self, variable: str | None = None) -> Self:
        """Its blocks need a stored key. `variable` is where `perdure credential set` looks for one to offer."""
        self._provider = replace(self._provider, key_variable=variable, needs=frozenset(["api_key"]))
        return self

    def with_oauth(self, *, authorize_url: str, token_url: str, scopes: Iterable[str] = ()) -> Self:
        """Its blocks need an OAuth 2 access token, which they read as `ctx.api_key`."""
        oauth = OAuth(authorize_url, token_url, tuple(scopes))
        self._provider = replace(self._provider, oauth=oauth, needs=frozenset(["api_key"]))
        return self

    def with_base_cost(self, *, credits: float | Decimal) -> Self:
        """What each step of its blocks costs, unless the block says otherwise."""
        self._provider = replace(self._provider, base_cost=as_credits(credits))
        return self

    def with_client(self, factory: Callable[[Credential, httpx2.AsyncClient], Any]) -> Self:
        """`factory(credential, http)` makes what its blocks get as `ctx.client`."""
        self._provider = replace(self._provider, client=factory)
        return self

    def build(self) -> Provider:
        return self._provider


def as_credits(amount: float | Decimal) -> Decimal:
    credits = Decimal(str(amount))
    if not credits.is_finite() or not 0 <= credits <= 10**9:
        raise ValueError(f"A cost must be from 0 to a billion credits, not {amount}.")
    return credits
