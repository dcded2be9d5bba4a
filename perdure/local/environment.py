"""What the server is told: our services' addresses and keys, overlaid with the user's own settings.

A setting changes when `up` is called with a new value. It stays when `up` is called without one, until `down`.
"""

import os
from pathlib import Path

from perdure.local import processes
from perdure.local.home import Home
from perdure.local.loopback import HOST
from perdure.local.postgres import DATABASE, USER
from perdure.settings import FEATURES, VAULT, FileSettings, VaultAccess, encrypts_history

# For each service, the variable that replaces it, then those that only make sense with that one.
_VARIABLES = {
    "temporal": ("PERDURE_TEMPORAL_ADDRESS", "PERDURE_TEMPORAL_UI"),
    "postgres": ("PERDURE_DATABASE_URL",),
    "vault": VAULT,
}
_FILES = ("PERDURE_VAULT_CA_FILE", "PERDURE_VAULT_KUBERNETES_TOKEN_FILE")
_PLAIN = (*FEATURES, "PERDURE_TEMPORAL_NAMESPACE")
SETTINGS = (*_PLAIN, *(name for names in _VARIABLES.values() for name in names))


def server_env(home: Home) -> dict[str, str]:
    env, settings = _own(home), home.settings()
    for names in _VARIABLES.values():
        if names[0] in settings:
            env = {name: value for name, value in env.items() if name not in names}
    return env | settings


def requested_settings(home: Home) -> dict[str, str]:
    """The settings in force, updated from this process's environment."""
    settings = home.settings() | {name: os.environ[name].strip() for name in _PLAIN if name in os.environ}
    for service, names in _VARIABLES.items():
        if os.environ.get(names[0]) and not _is_ours(home, service):
            settings |= {name: os.environ.get(name, "") for name in names}
    settings = {name: value for name, value in settings.items() if value}
    # The server runs in another folder.
    settings |= {name: str(Path(settings[name]).absolute()) for name in _FILES if name in settings}
    # A mistake is reported now, and not as a server that fails to start.
    encrypts_history(settings)
    FileSettings.from_env(settings)
    if "PERDURE_VAULT_URL" in settings:
        VaultAccess.from_env(settings)
    return settings


def _is_ours(home: Home, service: str) -> bool:
    """Whether the variable only repeats `server_env`, as in a shell that was set up for `perdure worker`."""
    own = _own(home) if home.has_keys() else {}
    name = _VARIABLES[service][0]
    if os.environ[name] != own.get(name):
        return False
    # An address alone proves nothing: the user's service may have the port that ours had last time.
    if service == "postgres" or os.environ.get("PERDURE_VAULT_TOKEN") == own["PERDURE_VAULT_TOKEN"]:
        return True
    record = processes.read_record(home, service)
    return record is not None and record.find() is not None


def _own(home: Home) -> dict[str, str]:
    keys = home.read_keys()
    forms = {
        "temporal": ("PERDURE_TEMPORAL_ADDRESS", ""),
        "temporal_ui": ("PERDURE_TEMPORAL_UI", "http://"),
        "vault": ("PERDURE_VAULT_URL", "http://"),
    }
    ports = home.ports()
    env = {name: f"{scheme}{HOST}:{ports[port]}" for port, (name, scheme) in forms.items() if port in ports}
    if "postgres" in ports:
        login = f"{USER}:{keys.database_password}"
        env["PERDURE_DATABASE_URL"] = f"postgresql://{login}@{HOST}:{ports['postgres']}/{DATABASE}"
    return env | {"PERDURE_VAULT_TOKEN": keys.vault_token, "PERDURE_OWNER_KEY": keys.owner_key}
