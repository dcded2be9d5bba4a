"""What a server or worker process is told through its environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from perdure.errors import Invalid

REQUIRED = ("PERDURE_TEMPORAL_ADDRESS", "PERDURE_DATABASE_URL", "PERDURE_VAULT_URL")

_VAULT_WAYS = {
    "PERDURE_VAULT_TOKEN": (),
    "PERDURE_VAULT_ROLE_ID": ("PERDURE_VAULT_SECRET_ID", "PERDURE_VAULT_AUTH_MOUNT"),
    "PERDURE_VAULT_KUBERNETES_ROLE": ("PERDURE_VAULT_KUBERNETES_TOKEN_FILE", "PERDURE_VAULT_AUTH_MOUNT"),
}
"""For each way to sign in to Vault, the variable that chooses it, and those that go with it."""
VAULT_SIGN_IN = tuple(dict.fromkeys(name for way, rest in _VAULT_WAYS.items() for name in (way, *rest)))
VAULT = ("PERDURE_VAULT_URL", "PERDURE_VAULT_CA_FILE", *VAULT_SIGN_IN)

_OIDC = ("PERDURE_OIDC_ISSUER", "PERDURE_OIDC_CLIENT_ID", "PERDURE_OIDC_CLIENT_SECRET")
_STRIPE = ("PERDURE_STRIPE_KEY", "PERDURE_STRIPE_WEBHOOK_SECRET", "PERDURE_STRIPE_URL")
_S3_KEY = ("PERDURE_S3_ACCESS_KEY_ID", "PERDURE_S3_SECRET_ACCESS_KEY")
_S3 = ("PERDURE_S3_BUCKET", "PERDURE_S3_URL", "PERDURE_S3_REGION", *_S3_KEY)
_FILES = ("PERDURE_FILE_STORE", "PERDURE_FILE_QUOTA_BYTES", "PERDURE_FILE_QUOTA_COUNT", *_S3)
FEATURES = (
    "PERDURE_ALLOW_HOSTS",
    "PERDURE_PUBLIC_URL",
    "PERDURE_ENCRYPT_HISTORY",
    "PERDURE_SANDBOX",
    *_OIDC,
    *_STRIPE,
    *_FILES,
)
"""The variables that name none of the three services."""


@dataclass(frozen=True)
class VaultToken:
    token: str = field(repr=False)


@dataclass(frozen=True)
class AppRole:
    role_id: str = field(repr=False)
    secret_id: str = field(repr=False)
    mount: str = "approle"


@dataclass(frozen=True)
class Kubernetes:
    role: str
    token_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    mount: str = "kubernetes"


@dataclass(frozen=True)
class VaultAccess:
    url: str
    sign_in: VaultToken | AppRole | Kubernetes
    ca_file: str | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        given = {name: value for name in VAULT if (value := env.get(name, "").strip())}
        url, ca_file = given.get("PERDURE_VAULT_URL", ""), given.get("PERDURE_VAULT_CA_FILE")
        if not re.match(r"https?://[^/]", url):
            raise Invalid("PERDURE_VAULT_URL must look like https://vault.example.com:8200.")
        if ca_file and not url.startswith("https"):
            raise Invalid("PERDURE_VAULT_CA_FILE is set, so PERDURE_VAULT_URL must begin with https://.")
        if ca_file and not Path(ca_file).is_file():
            raise Invalid(f"PERDURE_VAULT_CA_FILE names {ca_file}, which is not a file.")
        return cls(url, _vault_sign_in(given), ca_file)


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
class S3:
    bucket: str
    url: str | None = None
    region: str | None = None
    key_id: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class FileSettings:
    max_size: int = 10 * 10**9
    max_count: int = 10_000
    s3: S3 | None = None
    to_s3: bool = False
    """Where new content goes. What is already in S3 is read from there either way."""

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        given = {name: value for name in _FILES if (value := env.get(name, "").strip())}
        s3 = _s3(given) if given.keys() & set(_S3) else None
        store = given.get("PERDURE_FILE_STORE", "s3" if s3 else "postgres").lower()
        if store not in ("postgres", "s3") or (store == "s3" and not s3):
            raise Invalid("PERDURE_FILE_STORE must be postgres, or s3 with PERDURE_S3_BUCKET set.")
        size = _amount(given, "PERDURE_FILE_QUOTA_BYTES", cls.max_size)
        return cls(size, _amount(given, "PERDURE_FILE_QUOTA_COUNT", cls.max_count), s3, store == "s3")


@dataclass(frozen=True)
class Settings:
    temporal_address: str
    database_url: str = field(repr=False)
    vault: VaultAccess
    temporal_namespace: str = "default"
    temporal_ui: str | None = None
    owner_key: str | None = field(default=None, repr=False)
    allow_hosts: tuple[str, ...] = ()
    public_url: str | None = None
    """Where browsers reach the server. If unset, links use the address that a request came to."""
    oidc: Oidc | None = None
    stripe: Stripe | None = None
    encrypt_history: bool = False
    sandbox: bool = False
    files: FileSettings = FileSettings()

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        if missing := [name for name in REQUIRED if not env.get(name)]:
            raise Invalid(f"Set {', '.join(missing)}, or use `perdure up`, which runs these services for you.")
        return cls(
            temporal_address=env["PERDURE_TEMPORAL_ADDRESS"],
            database_url=env["PERDURE_DATABASE_URL"],
            vault=VaultAccess.from_env(env),
            encrypt_history=encrypts_history(env),
            sandbox=_switch(env, "PERDURE_SANDBOX"),
            files=FileSettings.from_env(env),
            temporal_namespace=env.get("PERDURE_TEMPORAL_NAMESPACE") or "default",
            temporal_ui=env.get("PERDURE_TEMPORAL_UI") or None,
            owner_key=env.get("PERDURE_OWNER_KEY") or None,
            allow_hosts=tuple(env.get("PERDURE_ALLOW_HOSTS", "").replace(",", " ").split()),
            public_url=_origin(env, "PERDURE_PUBLIC_URL"),
            oidc=Oidc(*values) if (values := _together(env, _OIDC)) else None,
            stripe=Stripe(*values) if (values := _together(env, _STRIPE)) else None,
        )


def cache_folder() -> Path:
    if chosen := os.environ.get("PERDURE_CACHE"):
        return Path(chosen).expanduser().resolve()
    if os.geteuid() == 0:
        # PostgreSQL then runs as another user, who could not reach a program below root's home.
        return Path("/var/cache/perdure")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "perdure"


def encrypts_history(env: Mapping[str, str]) -> bool:
    return _switch(env, "PERDURE_ENCRYPT_HISTORY")


def _switch(env: Mapping[str, str], name: str) -> bool:
    """A misspelt value must not pass for "off"."""
    text = env.get(name, "").strip().lower()
    if text not in ("", "0", "false", "1", "true"):
        raise Invalid(f"{name} must be 1 or 0.")
    return text in ("1", "true")


def _amount(given: Mapping[str, str], name: str, default: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := given.get(name, str(default))):
        raise Invalid(f"{name} must be a whole number in digits alone, such as {default}.")
    return int(text)


def _s3(given: Mapping[str, str]) -> S3:
    bucket, url, region, key_id, secret = (given.get(name) for name in _S3)
    if not bucket or not re.fullmatch(r"[\w.-]{3,255}", bucket, re.ASCII):
        raise Invalid("PERDURE_S3_BUCKET must be the name of a bucket, with no s3:// and no path.")
    if url and not re.fullmatch(r"https?://([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/\S*)?", url):
        raise Invalid("PERDURE_S3_URL must look like https://s3.example.com.")
    if bool(key_id) != bool(secret):
        raise Invalid(f"Set both {' and '.join(_S3_KEY)}, or neither.")
    if not re.fullmatch(r"[!-~]*", f"{key_id}{secret}"):
        raise Invalid(f"{' or '.join(_S3_KEY)} holds a space or another character that no key has. Copy it again.")
    if not find_spec("boto3"):
        raise Invalid("Keeping files in S3 needs an extra: pip install 'perdure[s3]'.")
    return S3(bucket, url, region, key_id, secret)


def _vault_sign_in(given: Mapping[str, str]) -> VaultToken | AppRole | Kubernetes:
    if ("PERDURE_VAULT_ROLE_ID" in given) != ("PERDURE_VAULT_SECRET_ID" in given):
        raise Invalid("Set both PERDURE_VAULT_ROLE_ID and PERDURE_VAULT_SECRET_ID, or neither.")
    ways = [way for way in _VAULT_WAYS if way in given]
    if not ways:
        raise Invalid(
            "Set one way to sign in to Vault: PERDURE_VAULT_TOKEN, PERDURE_VAULT_ROLE_ID with "
            "PERDURE_VAULT_SECRET_ID, or PERDURE_VAULT_KUBERNETES_ROLE."
        )
    if len(ways) > 1:
        raise Invalid(f"{' and '.join(ways)} each choose a way to sign in to Vault. Set only one.")
    [way] = ways
    if stray := [name for name in VAULT_SIGN_IN if name in given and name not in (way, *_VAULT_WAYS[way])]:
        raise Invalid(f"{stray[0]} has no meaning with {way}. Unset one of them.")
    if way == "PERDURE_VAULT_TOKEN":
        if not re.fullmatch(r"[!-~]+", given[way]):
            raise Invalid("PERDURE_VAULT_TOKEN holds a space or another character that no token has. Copy it again.")
        return VaultToken(given[way])
    mount = given.get("PERDURE_VAULT_AUTH_MOUNT", "").strip("/").removeprefix("auth/")
    if way == "PERDURE_VAULT_ROLE_ID":
        return AppRole(given[way], given["PERDURE_VAULT_SECRET_ID"], mount or AppRole.mount)
    token_file = given.get("PERDURE_VAULT_KUBERNETES_TOKEN_FILE", Kubernetes.token_file)
    return Kubernetes(given[way], token_file, mount or Kubernetes.mount)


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
