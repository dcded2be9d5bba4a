"""One process's standing with Vault: it signs in, keeps its token alive, and turns every failure into Unavailable.

However many callers find the token dead, there is one sign-in, and all of them share its outcome.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hvac
import requests
from hvac import exceptions

from perdure.errors import Unavailable
from perdure.settings import AppRole, Kubernetes, VaultAccess, VaultToken

# Seconds before each sign-in after a refusal. Vault locks a role id, for every process that uses it, after five
# refusals with less than 15 minutes between them, so one process with a stale secret id must stay below that.
_APPROLE_PAUSES = (1, 10, 60, 16 * 60)
_PAUSE = 1
_IDLE_SECONDS = 60

_log = logging.getLogger(__name__)


class Rejected(Unavailable):
    """Vault works, and says no to this request. To a caller that does not expect it, it is an outage like any other."""

    code = "vault-down"

    def __init__(self, message: str, reason: str = "", *, absent: bool = False) -> None:
        super().__init__(message)
        self.reason, self.absent = reason, absent


class _Denied(Rejected):
    """Vault's answer both to a dead token and to a live one that lacks the right."""


@dataclass
class _Lease:
    token: str = field(repr=False)
    ends: float = math.inf
    due: float = 0
    """When to renew or replace it."""
    renewable: bool | None = None
    """None until Vault has said."""
    ttl: float = 0

    def extend(self, ttl: float, renewable: bool, asked: float) -> None:
        # A term shorter than the last one has met the token's maximum, so renewing again would gain nothing.
        self.renewable, self.ttl = renewable and ttl >= self.ttl, ttl
        self.ends, self.due = (asked + ttl, asked + ttl / 2) if ttl else (math.inf, math.inf)


class VaultSession:
    def __init__(self, access: VaultAccess, token_name: str = "PERDURE_VAULT_TOKEN") -> None:
        self._url, self._way, self._token_name = access.url, access.sign_in, token_name
        self._http = requests.Session()
        host = urlsplit(access.url).hostname or ""
        self._http.trust_env = not (host.startswith("127.") or host in ("localhost", "::1"))  # No proxy for loopback.
        self._http.verify = access.ca_file or True
        self._lease = _Lease(self._way.token) if isinstance(self._way, VaultToken) else None
        self._signing_in: asyncio.Task[_Lease] | None = None
        self._refusals, self._not_before = 0, 0.0
        self._replaced = asyncio.Event()

    async def call(self, request: Callable[[hvac.Client], Any], needs: str) -> Any:
        """`needs` names what Vault must have for this request to make sense."""
        lease = self._lease
        if lease is None or (lease.ends <= time.monotonic() and not isinstance(self._way, VaultToken)):
            lease = await self._replace(lease)
        try:
            return await self._send(lease.token, request, needs)
        except _Denied:
            if lease is self._lease and await self._is_alive(lease):
                raise
        return await self._send((await self._replace(lease)).token, request, needs)

    async def keep(self) -> None:
        """Renews the token halfway through each term, and replaces one that is running out. Runs until cancelled."""
        pause, complaint = 0.0, None
        while True:
            try:
                pause, complaint = await self._tend(), None
            except Unavailable as error:
                if error.message != complaint:
                    _log.warning("No lasting token for Vault yet: %s", error.message)
                # After an outage there may be little of the term left, while a refused token tends to stay refused.
                refused_again = isinstance(error, Rejected) and error.message == complaint
                pause, complaint = min(pause * 2, _IDLE_SECONDS) if refused_again else _PAUSE, error.message
            self._replaced.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replaced.wait(), min(pause, _IDLE_SECONDS))

    async def describe(self) -> str:
        """How it signs in, and whether that will last."""
        match self._way:
            case AppRole(mount=mount) | Kubernetes(mount=mount):
                return f"the {type(self._way).__name__} sign-in at auth/{mount}"
        found = (await self.call(_look_up, "tokens"))["data"]
        if found["ttl"] and not found.get("renewable"):
            return f"the token, which cannot be renewed and ends at {found['expire_time']}"
        return "the token"

    async def close(self) -> None:
        """Gives back a token that it signed in for. One that it was handed is not its own to revoke."""
        if self._lease and not isinstance(self._way, VaultToken):
            with suppress(Unavailable):
                await self._send(self._lease.token, lambda client: client.auth.token.revoke_self(), "tokens")
        self._http.close()

    async def _tend(self) -> float:
        """Gives the seconds until there is more to do."""
        lease, asked = self._lease or await self._replace(None), time.monotonic()
        if lease.due > asked:
            return lease.due - asked
        try:
            if lease.renewable is None:
                found = (await self._send(lease.token, _look_up, "tokens"))["data"]
                lease.extend(found["ttl"], bool(found.get("renewable")), asked)
            elif lease.renewable:
                auth = (await self._send(lease.token, lambda client: client.auth.token.renew_self(), "tokens"))["auth"]
                lease.extend(max(auth["lease_duration"], 0.1), auth["renewable"], asked)
            elif isinstance(self._way, VaultToken):
                left, lease.due = max(lease.ends - asked, 0), math.inf
                _log.warning("%s ends in %d s, and cannot be renewed. Restart with another.", self._token_name, left)
            else:
                await self._replace(lease)
        except Rejected:
            await self._replace(lease)
        return 0

    async def _is_alive(self, lease: _Lease) -> bool:
        try:
            await self._send(lease.token, _look_up, "tokens")
        except _Denied:
            return False
        return True

    async def _replace(self, dead: _Lease | None) -> _Lease:
        if isinstance(self._way, VaultToken):
            raise Rejected(
                f"Vault refuses {self._token_name}: it is wrong, has expired or was revoked, or lacks the policy from "
                "`perdure vault-policy`."
            )
        if self._lease and self._lease is not dead:
            return self._lease
        if self._signing_in is None or (self._signing_in.done() and time.monotonic() >= self._not_before):
            self._signing_in = asyncio.create_task(self._sign_in(self._way))
            self._signing_in.add_done_callback(lambda task: task.cancelled() or task.exception())
        # Until the pause is over, the finished task repeats its outcome. One caller's cancel must not end it for all.
        await asyncio.wait([self._signing_in])
        if isinstance(error := self._signing_in.exception(), Unavailable):
            raise Unavailable(error.message, code=error.code)
        return self._signing_in.result()

    async def _sign_in(self, way: AppRole | Kubernetes) -> _Lease:
        asked = time.monotonic()
        try:
            auth = (await self._send("", lambda client: _log_in(client, way), "the auth method"))["auth"]
        except Rejected:
            pauses = _APPROLE_PAUSES if isinstance(way, AppRole) else (_PAUSE,)
            self._not_before = time.monotonic() + pauses[min(self._refusals, len(pauses) - 1)]
            self._refusals += 1
            names = "ROLE_ID, PERDURE_VAULT_SECRET_ID" if isinstance(way, AppRole) else "KUBERNETES_ROLE, its bindings"
            raise _down(
                f"Vault refuses the {type(way).__name__} sign-in at auth/{way.mount}. "
                f"Check PERDURE_VAULT_{names} and PERDURE_VAULT_AUTH_MOUNT."
            ) from None
        self._lease, self._refusals = _Lease(auth["client_token"]), 0
        self._lease.extend(auth["lease_duration"], auth["renewable"], asked)
        self._replaced.set()
        return self._lease

    async def _send(self, token: str, request: Callable[[hvac.Client], Any], needs: str) -> Any:
        # A client for each request, so that a sign-in never changes the token under a thread that is using it.
        client = hvac.Client(url=self._url, token=token, timeout=5, session=self._http)
        try:
            reply = await asyncio.to_thread(request, client)
        except exceptions.Forbidden:
            raise _Denied(f"Vault denies access to {needs}. Grant the policy from `perdure vault-policy`.") from None
        except (exceptions.InvalidPath, exceptions.InvalidRequest) as error:
            absent = isinstance(error, exceptions.InvalidPath) and not error.errors
            message = f"Vault rejects the request. Check that it has {needs}."
            raise Rejected(message, str(error.errors), absent=absent) from None
        except exceptions.VaultDown:
            raise _down("Vault is sealed.") from None
        except requests.exceptions.SSLError:
            raise _down("Vault's certificate is not trusted. Check PERDURE_VAULT_CA_FILE and the URL.") from None
        except (exceptions.VaultError, OSError):
            raise _down("Vault cannot be reached.") from None
        if isinstance(reply, requests.Response) and reply.status_code != 204:
            raise _down("What answers at PERDURE_VAULT_URL is not Vault.")
        return reply


def _log_in(client: hvac.Client, way: AppRole | Kubernetes) -> Any:
    if isinstance(way, AppRole):
        return client.auth.approle.login(way.role_id, way.secret_id, use_token=False, mount_point=way.mount)
    try:
        jwt = Path(way.token_file).read_text(errors="replace").strip()  # Each time, since Kubernetes replaces it.
    except OSError as error:
        message = f"{way.token_file} cannot be read: {error.strerror}. Check PERDURE_VAULT_KUBERNETES_TOKEN_FILE."
        raise _down(message) from None
    return client.auth.kubernetes.login(way.role, jwt, use_token=False, mount_point=way.mount)


def _look_up(client: hvac.Client) -> Any:
    return client.auth.token.lookup_self()


def _down(message: str) -> Unavailable:
    return Unavailable(message, code="vault-down")
