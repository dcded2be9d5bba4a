"""Vault on file storage, unsealed after each start.

While the file `unfinished` exists, Vault has never been unsealed and so holds no secret. Only then is its data deleted.
"""

import json
import shutil
import time
from typing import Any

import psutil

from perdure.errors import Unavailable
from perdure.local import loopback
from perdure.local.home import Home, read_json, sync_folder, write_json
from perdure.local.loopback import HOST
from perdure.local.processes import Command
from perdure.local.service import Service
from perdure.store.vault_policy import HISTORY_KEY, POLICY

_CENTURY = "876000h"
_MOUNTS = {"secret": {"type": "kv", "options": {"version": "2"}}, "transit": {"type": "transit"}}


class Vault(Service):
    name = "vault"
    title = "Vault"
    port_names = ("vault",)
    replaced_by = "PERDURE_VAULT_URL"

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self._storage = self.data / "storage"
        self._unfinished = self.data / "unfinished"
        self._config = home.run / "vault-config.json"
        self._keys = home.keys / "vault.json"

    def prepare(self) -> None:
        self.data.mkdir(mode=0o700, exist_ok=True)
        if self._unfinished.exists():
            shutil.rmtree(self._storage, ignore_errors=True)
        elif not self._storage.exists():
            self._unfinished.touch()
            sync_folder(self.data)
        elif not self._keys.exists():
            raise Unavailable(f"{self._keys} is missing, and the secrets cannot be read without it. Restore it")
        address = f"{HOST}:{self.port}"
        config = {
            "storage": {"file": {"path": str(self._storage)}},
            "listener": {"tcp": {"address": address, "tls_disable": True}},
            "api_addr": f"http://{address}",
            "disable_mlock": True,
            "disable_clustering": True,
            "max_lease_ttl": _CENTURY,
        }
        write_json(self._config, config)

    def command(self) -> Command:
        return self.program("vault", "server", "-config", self._config)

    def update_policy(self) -> None:
        """For a Vault that another version started, and that has been running since."""
        if self.wanted() and (record := self.current()) and (process := record.find()):
            path, root = "/v1/sys/policies/acl/perdure", _header(self.root_token())
            status, reply = loopback.request(process, self.port, "GET", path, None, root)
            if status == 200 and json.loads(reply)["data"]["policy"] != POLICY:
                self._provide(process)

    def root_token(self) -> str:
        return str(read_json(self._keys)["root_token"])

    def answers(self, process: psutil.Process) -> bool:
        return self._health(process) == 200

    def configure(self, process: psutil.Process) -> bool:
        if not self._health(process):
            return False
        if self._unfinished.exists():
            self._initialise(process)
        self.tend(process)
        if not self.answers(process):
            return False
        self._provide(process)
        return True

    def tend(self, process: psutil.Process) -> None:
        if self._health(process) == 503:
            self._call(process, "PUT", "sys/unseal", {"key": read_json(self._keys)["unseal_key"]})

    def _initialise(self, process: psutil.Process) -> None:
        made = self._call(process, "PUT", "sys/init", {"secret_shares": 1, "secret_threshold": 1})
        if self._keys.exists():
            # It may be the only key to data that was moved away.
            self._keys.rename(self._keys.with_name(f"vault-until-{time.time_ns()}.json"))
        write_json(self._keys, {"unseal_key": made["keys"][0], "root_token": made["root_token"]})
        self._unfinished.unlink()
        sync_folder(self.data)

    def _provide(self, process: psutil.Process) -> None:
        """Set the policy, and add whichever of the mounts, the history key and the server's token is missing."""
        root = self.root_token()
        mounted = self._call(process, "GET", "sys/mounts", token=root)["data"]
        for path, mount in _MOUNTS.items():
            if f"{path}/" not in mounted:
                self._call(process, "POST", f"sys/mounts/{path}", mount, root)
        self._call(process, "POST", f"transit/keys/{HISTORY_KEY}", {}, root)  # Leaves an existing key as it is.
        self._call(process, "PUT", "sys/policies/acl/perdure", {"policy": POLICY}, root)
        token = self.home.read_keys().vault_token
        status, _ = loopback.request(process, self.port, "GET", "/v1/auth/token/lookup-self", None, _header(token))
        if status != 200:
            wanted = {"id": token, "policies": ["perdure"], "ttl": _CENTURY, "no_parent": True}
            wanted["no_default_policy"] = True
            self._call(process, "POST", "auth/token/create", wanted, root)

    def _health(self, process: psutil.Process) -> int:
        return loopback.request(process, self.port, "GET", "/v1/sys/health")[0]

    def _call(self, process: psutil.Process, method: str, path: str, body: object = None, token: str = "") -> Any:
        status, reply = loopback.request(process, self.port, method, f"/v1/{path}", body, _header(token), timeout=30)
        if status not in (200, 204):
            raise Unavailable(f"{method} {path} gave {status or 'no answer'} {reply.decode(errors='replace').strip()}")
        return json.loads(reply or b"{}")


def _header(token: str) -> dict[str, str]:
    return {"X-Vault-Token": token} if token else {}
