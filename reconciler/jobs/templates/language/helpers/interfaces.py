"""This host's addresses, as go-sockaddr describes and classes them."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface, ip_network
from pathlib import Path

import psutil

_NOT_FORWARDABLE = (
    "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 "
    "::1/128 ::/128 ::ffff:0:0/96 2001:db8::/32 2001:10::/28 fe80::/10"
)
_PRIVATE_USE = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16"
RFCS = {
    "1918": _PRIVATE_USE,
    "3927": "169.254.0.0/16",
    "4193": "fc00::/7",
    "6598": "100.64.0.0/10",
    # go-sockaddr takes all of 2001::/16, where the RFC has 2001::/23.
    "6890": f"{_NOT_FORWARDABLE} {_PRIVATE_USE} 100.64.0.0/10 192.88.99.0/24 198.18.0.0/15 "
    "64:ff9b::/96 100::/64 2001::/16 2002::/16 fc00::/7",
}
_FLAGS = ("up", "broadcast", "loopback", "pointopoint", "multicast", "running")  # psutil's names, in Go's order.


@dataclass(frozen=True)
class InterfaceAddress:
    name: str
    flags: tuple[str, ...]
    address: IPv4Interface | IPv6Interface
    default: bool  # The default route leaves by this interface.

    def within(self, networks: str) -> bool:
        """Whether its whole subnet lies in one of these."""
        own = self.address.network
        candidates = (ip_network(network, strict=False) for network in networks.split())
        return any(own[0] in network and own[-1] in network for network in candidates)

    @property
    def forwardable(self) -> bool:
        return not self.within(_NOT_FORWARDABLE)

    @property
    def private(self) -> bool:
        return self.within(RFCS["6890"])


def interface_addresses() -> list[InterfaceAddress]:
    """In the kernel's order of interfaces, each with IPv4 before IPv6."""
    states, default, found = psutil.net_if_stats(), _default_interface(), []
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]  # An alias, such as eth0:1, is an address of eth0.
        held = states[name].flags.split(",") if name in states else []
        flags = tuple(flag.replace("pointopoint", "pointtopoint") for flag in _FLAGS if flag in held)
        for entry in entries:
            if entry.family in {socket.AF_INET, socket.AF_INET6}:
                bits = int(ip_address(entry.netmask)).bit_count()
                address = ip_interface(f"{entry.address.partition('%')[0]}/{bits}")
                found.append(InterfaceAddress(name, flags, address, name == default))
    order = {name: index for index, name in socket.if_nameindex()}
    return sorted(found, key=lambda each: (order.get(each.name, 0), each.address.version))


def _default_interface() -> str | None:
    """As in go-sockaddr, only an IPv4 route through a gateway counts."""
    for line in Path("/proc/net/route").read_text().splitlines()[1:]:
        name, _, gateway, _, _, _, _, mask, *_ = line.split()
        if int(gateway, 16) and not int(mask, 16):
            return name
    return None
