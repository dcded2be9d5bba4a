"""What a server or worker process is told through its environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from perdure.errors import Invalid

REQUIRED = ("PERDURE_TEMPORAL_ADDRESS", "PERDURE_DATABASE_URL", "PERDURE_VAULT_URL", "PERDURE_VAULT_TOKEN")

_OIDC = ("PERDURE_OIDC_ISSUER", "PERDURE_OIDC_CLIENT_ID", "PERDURE_OIDC_CLIENT_SECRET")
_STRIPE = ("PERDURE_STRIPE_KEY", "PERDURE_STRIPE_WEBHOOK_SECRET", "PERDURE_STRIPE_URL")
FEATURES = ("PERDURE_ALLOW_HOSTS", "PERDURE_PUBLIC_URL", *_OIDC, *_STRIPE)
"""The variables that name none of the three services."""


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    client_secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Stripe:
    key: str = field(repr=False)
    webhook_secret: str = field(repr=False)
    url: str | None = None


@dataclass(frozen=True)
class Settings:
    temporal_address: str
    database_url: str = field(repr=False)
    vault_url: str
    vault_token: str = field(repr=False)
    temporal_namespace: str = "default"
    temporal_ui: str | None = None
    owner_key: str | None = field(default=None, repr=False)
    allow_hosts: tuple[str, ...] = ()
    public_url: str | None = None
    """Where browsers reach the server. If unset, links use the address that a request came to."""
    oidc: Oidc | None = None
    stripe: Stripe | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        if missing := [name for name in REQUIRED if not env.get(name)]:
            raise Invalid(f"Set {', '.join(missing)}, or use `perdure up`, which runs these services for you.")
        return cls(
            temporal_address=env["PERDURE_TEMPORAL_ADDRESS"],
            database_url=env["PERDURE_DATABASE_URL"],
            vault_url=env["PERDURE_VAULT_URL"],
            vault_token=env["PERDURE_VAULT_TOKEN"],
            temporal_namespace=env.get("PERDURE_TEMPORAL_NAMESPACE") or "default",
            temporal_ui=env.get("PERDURE_TEMPORAL_UI") or None,
            owner_key=env.get("PERDURE_OWNER_KEY") or None,
            allow_hosts=tuple(env.get("PERDURE_ALLOW_HOSTS", "").replace(",", " ").split()),
            public_url=_origin(env, "PERDURE_PUBLIC_URL"),
            oidc=Oidc(*values) if (values := _together(env, _OIDC)) else None,
            stripe=Stripe(*values) if (values := _together(env, _STRIPE)) else None,
        )


def _together(env: Mapping[str, str], names: tuple[str, str, str]) -> tuple[str, str, str | None] | None:
    """Two variables that need each other, and an optional third."""
    first, second, third = (env.get(name) for name in names)
    if first and second:
        return first, second, third or None
    if first or second or third:
        raise Invalid(f"Set both {names[0]} and {names[1]}, or none of {', '.join(names)}.")
    return None


def _origin(env: Mapping[str, str], name: str) -> str | None:
    if not (text := env.get(name, "").rstrip("/").lower()):
        return None
    if not re.fullmatch(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", text):
        raise Invalid(f"{name} must look like https://perdure.example.com, with no path.")
    return text.removesuffix(":443" if text.startswith("https") else ":80")
