"""Outside services: how a block signs in to one, what a call costs, and how its client is made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, Self, TypeAlias

import httpx2

Kind: TypeAlias = Literal["api_key", "password", "headers", "oauth"]
"""The ways of signing in over HTTP."""
AnyKind: TypeAlias = Literal[Kind, "command"]


@dataclass(frozen=True)
class Credential:
    """A stored credential, as it is handed to one attempt of one step. An OAuth access token comes as `api_key`."""

    name: str
    provider: str
    api_key: str = field(default="", repr=False)
    base_url: str | None = None
    hosts: tuple[str, ...] = ()
    username: str = ""
    password: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    trusted: bool = True
    """An owner set its `base_url`, which may therefore be a private address."""
    command: Sequence[str] = field(default=(), repr=False, hash=False)
    """A program that an operator has chosen, and its arguments. `env` holds its secret variables."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)


@dataclass(frozen=True)
class OAuth:
    authorize_url: str
    token_url: str
    scopes: tuple[str, ...]


@dataclass(frozen=True)
class Rates:
    """Credits for each step, for each second that it takes, and for each byte of its inputs as JSON."""

    run: Decimal = Decimal(0)
    second: Decimal = Decimal(0)
    byte: Decimal = Decimal(0)


@dataclass(frozen=True)
class Provider:
    name: str
    key_variable: str | None = None
    oauth: OAuth | None = None
    rates: Rates = Rates()
    client: Callable[[Credential, httpx2.AsyncClient], Any] | None = None
    needs: frozenset[str] = frozenset()
    """What a credential for it must have, of secret, base_url and hosts. With none, its blocks need no credential."""
    kinds: tuple[AnyKind, ...] = ()
    """The kinds of secret that it takes, the usual one first."""
    only_if_named: bool = False
    """A node uses a credential of this provider only if it names one."""


class ProviderBuilder:
    """`ProviderBuilder("websearch").with_api_key("WEBSEARCH_API_KEY").with_base_cost(credits=2).build()`"""

    def __init__(self, name: str) -> None:
        self._provider = Provider(name)

    def with_api_key(self, variable: str | None = None) -> Self:
        """Its blocks need a stored key. `variable` is where the command line looks for one to offer."""
        return self._taking("api_key", key_variable=variable)

    def with_user_password(self) -> Self:
        """Its blocks need a user name and password, which they read from `ctx.credential`."""
        return self._taking("password")

    def with_oauth(self, *, authorize_url: str, token_url: str, scopes: Iterable[str] = ()) -> Self:
        """Its blocks need an OAuth 2 access token, which they read as `ctx.api_key`. A fixed one will do too."""
        return self._taking("oauth", oauth=OAuth(authorize_url, token_url, tuple(scopes)))._taking("api_key")

    def with_base_cost(
        self, *, credits: float | Decimal = 0, per_second: float | Decimal = 0, per_byte: float | Decimal = 0
    ) -> Self:
        """What each step of its blocks costs, unless the block says otherwise. Bytes are those of its inputs."""
        self._provider = replace(self._provider, rates=Rates(*map(as_credits, (credits, per_second, per_byte))))
        return self

    def with_client(self, factory: Callable[[Credential, httpx2.AsyncClient], Any]) -> Self:
        """`factory(credential, http)` makes what its blocks get as `ctx.client`."""
        self._provider = replace(self._provider, client=factory)
        return self

    def build(self) -> Provider:
        return self._provider

    def _taking(self, kind: Kind, **changes: Any) -> Self:
        kinds = tuple(dict.fromkeys((*self._provider.kinds, kind)))
        self._provider = replace(self._provider, kinds=kinds, needs=frozenset(["secret"]), **changes)
        return self


def as_credits(amount: float | Decimal) -> Decimal:
    credits = Decimal(str(amount))
    if not credits.is_finite() or not 0 <= credits <= 10**9:
        raise ValueError(f"A cost must be from 0 to a billion credits, not {amount}.")
    return credits
