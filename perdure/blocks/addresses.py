"""Which addresses a block may reach: public ones, and those that an operator has allowed."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Self

# Not public, although `is_global` says so in some Python versions. The last is a cloud's host agent.
_SPECIAL = [
    ip_network(network)
    for network in ("192.0.0.0/24", "192.88.99.0/24", "fec0::/10", "64:ff9b:1::/48", "2001::/23", "168.63.129.16/32")
]
_CARRY_IPV4 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            return is_public(IPv4Address(int(address) & 0xFFFF_FFFF))
        if address.sixtofour:
            return is_public(address.sixtofour)
    special = address.is_multicast or address.is_reserved or any(address in network for network in _SPECIAL)
    return address.is_global and not special


@dataclass(frozen=True)
class HostRule:
    """`name`, `*.domain`, an address or a network, each with an optional `:port`."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.strip().lower().rpartition(":")
        if not (colon and port.isdecimal() and (":" not in host or host.endswith("]"))):
            host, port = text.strip().lower(), ""
        return cls(host.strip("[]").rstrip("."), int(port) if port else None)

    def covers(self, host: str, port: int) -> bool:
        host = host.lower().rstrip(".")
        if self.port not in (None, port):
            return False
        with suppress(ValueError):
            return ip_address(host) in ip_network(self.host, strict=False)
        return host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host


def covered(rules: Iterable[str], host: str, port: int) -> bool:
    return any(HostRule.parse(rule).covers(host, port) for rule in rules)


def may_reach(allowed: Iterable[str], host: str, address: str, port: int) -> bool:
    """Whether a connection may go to `address`, which `host` has just resolved to."""
    rules = list(allowed)
    return is_public(ip_address(address)) or covered(rules, host, port) or covered(rules, address, port)
