"""What is wrong with a credential, and the command that mends it."""

import shlex
from dataclasses import dataclass

from perdure.blocks.providers import Provider
from perdure.store.tables import Credential

_OPTIONS = {"base_url": " --base-url URL", "hosts": " --host HOST"}
_KIND_OPTIONS = {"password": " --username NAME", "oauth": " --client-id ID"}


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    lead: str
    command: str

    @property
    def hint(self) -> str:
        return f"{self.lead} with: {self.command}"


def command(name: str, provider: Provider) -> str:
    options = "".join(option for field, option in _OPTIONS.items() if field in provider.needs)
    named = f" --provider {provider.name}" if name != provider.name else ""
    return f"perdure credential set {shlex.quote(name)}{named}{options}{_KIND_OPTIONS.get(provider.kinds[0], '')}"


def unfit(row: Credential | None, name: str, provider: Provider) -> Fault | None:
    if row is None:
        return Fault("missing-credential", f'The credential "{name}" is not stored.', "Add it", command(name, provider))
    if row.provider != provider.name:  # Or a graph could send one service's key to another.
        message = f'The credential "{name}" is for {row.provider}, but this node needs one for {provider.name}.'
        return Fault("missing-credential", message, "Name another, and add it", command("NAME", provider))
    return None


def disconnected(row: Credential) -> Fault:
    connect = f"perdure credential connect {shlex.quote(row.name)}" + " --personal" * bool(row.holder)
    if row.status == "not_connected":
        return Fault("missing-credential", f'The credential "{row.name}" is not connected yet.', "Connect it", connect)
    message = f'The credential "{row.name}" has been revoked or has expired: reconnect needed.'
    return Fault("reconnect-needed", message, "Connect it again", connect)
