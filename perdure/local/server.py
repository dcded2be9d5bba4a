"""Perdure's own API and worker. It is restarted whenever what it was told about the other services changes."""

import os
import sys

import psutil

from perdure.local import loopback
from perdure.local.environment import SETTINGS, server_env
from perdure.local.loopback import HOST
from perdure.local.processes import Command
from perdure.local.service import Service


class Server(Service):
    name = "server"
    title = "The Perdure server"
    port_names = ("server",)
    patience = 20

    def command(self) -> Command:
        env = {name: value for name, value in os.environ.items() if name not in SETTINGS}
        # Libraries differ in which spelling they read.
        direct = (env.get("no_proxy") or env.get("NO_PROXY") or "").strip()
        env["no_proxy"] = env["NO_PROXY"] = direct if direct == "*" else f"{direct},{HOST},localhost".lstrip(",")
        # Python imports from its working folder first, and this one never holds a package.
        args = [sys.executable, "-m", "perdure", "server", "--port", str(self.port)]
        return Command(args, self.home.run, env | server_env(self.home))

    def depends_on(self) -> object:
        return sorted(server_env(self.home).items())

    def answers(self, process: psutil.Process) -> bool:
        return loopback.request(process, self.port, "GET", "/healthz")[0] == 200
