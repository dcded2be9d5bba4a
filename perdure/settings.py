"""What a server or worker process is told through its environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from perdure.errors import Invalid

REQUIRED = ("PERDURE_TEMPORAL_ADDRESS", "PERDURE_DATABASE_URL", "PERDURE_VAULT_URL", "PERDURE_VAULT_TOKEN")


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
        )
