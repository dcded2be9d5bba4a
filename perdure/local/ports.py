"""Chooses loopback ports, and keeps other installations off them while a service starts or restarts.

A claim is a UDP socket bound to the same number: every user's supervisor sees it, and it ends with its holder.
"""

import random
import socket
import threading

from perdure.errors import Unavailable
from perdure.local.home import Home, write_json
from perdure.local.loopback import HOST

USUAL = {"server": 8080, "temporal": 7233, "temporal_ui": 8233, "postgres": 5432, "vault": 8200}

# Below the range from which the system numbers outgoing connections, which could take a port during a restart.
_SPARE = range(20000, 32000)


class Ports:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._claims: dict[int, socket.socket] = {}
        self._lock = threading.Lock()

    def keep(self, name: str) -> None:
        """Claim the port on which one of our processes already listens."""
        with self._lock:
            self._claim(self._home.ports()[name])

    def choose(self, name: str) -> None:
        """Settle on the port used last time if it is free, else the usual one, else any."""
        with self._lock:
            saved = self._home.ports()
            others = {port for other, port in saved.items() if other != name}
            for port in (saved.get(name, USUAL[name]), USUAL[name], *random.sample(_SPARE, 200)):
                if port in others or not self._claim(port):
                    continue
                if _is_free(port):
                    if port != saved.get(name):
                        write_json(self._home.ports_file, saved | {name: port})
                    return
                self._claims.pop(port).close()
        raise Unavailable(f"No free port was found for {name} on {HOST}.")

    def _claim(self, port: int) -> bool:
        if port not in self._claims:
            claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                claim.bind((HOST, port))
            except OSError:
                claim.close()
                return False
            self._claims[port] = claim
        return True


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        # As the services do: connections lingering from the last run do not make a port busy.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
