"""A network namespace with one bridge, which joins the servers to the hosts and has no way out."""

import contextlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox import namespaces

_SUBNET = "10.77.0"
# The servers' address and the first hosts', for a certificate to name.
ADDRESSES = tuple(f"{_SUBNET}.{number}" for number in (1, 11, 12, 13))


class Network:
    """The thread that creates it is inside until `close`, with every thread and process that it starts meanwhile."""

    address = f"{_SUBNET}.1"

    def __init__(self) -> None:
        self._numbers = iter(range(11, 255))
        with contextlib.ExitStack() as stack:
            self._outside = _hold_namespace(stack)
            stack.enter_context(namespaces.entered("net"))
            self._inside = _hold_namespace(stack)
            _ip(
                self._inside,
                "link set lo up",
                # Without a hardware address of its own, a bridge changes it as hosts come and go.
                f"link add lan address {_hardware_address(self.address)} type bridge",
                f"address add {self.address}/24 dev lan",
                "link set lan up",
            )
            self._stack = stack.pop_all()

    def outside(self) -> contextlib.AbstractContextManager[None]:
        """Return to the real network for a moment, for example to download something."""
        return namespaces.entered("net", self._outside)

    def new_address(self) -> str:
        return f"{_SUBNET}.{next(self._numbers)}"

    def attach(self, address: str, pid: int) -> None:
        """Give the network namespace of `pid` an `eth0` on the bridge."""
        link, peer = _link(address), f"eth0 address {_hardware_address(address)} netns {pid}"
        _ip(self._inside, f"link add {link} type veth peer name {peer}", f"link set {link} master lan up")
        _ip(
            Path(f"/proc/{pid}/ns/net"),
            "link set lo up",
            f"address add {address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {self.address}",
        )

    def detach(self, address: str) -> None:
        # The kernel removes a dead namespace's links too, but only later.
        with contextlib.suppress(SandboxError):
            _ip(self._inside, f"link delete {_link(address)}")

    def set_plugged(self, address: str, plugged: bool) -> None:
        _ip(self._inside, f"link set {_link(address)} {'master lan' if plugged else 'nomaster'}")

    def refuse(self, address: str, ports: Iterable[int]) -> None:
        """Reset a host's connections to these ports of the servers, until `admit`."""
        listed = ", ".join(map(str, ports))
        rules = f"""
            table ip {_link(address)} {{
                chain requests {{
                    type filter hook input priority 0
                    ip saddr {address} tcp dport {{ {listed} }} reject with tcp reset
                }}
                chain answers {{
                    type filter hook output priority 0
                    ip daddr {address} tcp sport {{ {listed} }} tcp flags & rst == 0 drop
                }}
            }}
        """
        _run(self._inside, ["nft", "-f", "-"], rules)

    def admit(self, address: str) -> None:
        _run(self._inside, ["nft", "-f", "-"], f"add table ip {_link(address)}\ndelete table ip {_link(address)}\n")

    def close(self) -> None:
        self._stack.close()


def _hold_namespace(stack: contextlib.ExitStack) -> Path:
    """A path to this thread's network namespace that any thread or process can open."""
    handle = stack.enter_context(Path("/proc/thread-self/ns/net").open())  # noqa: SIM115
    return Path(f"/proc/{os.getpid()}/fd/{handle.fileno()}")


def _link(address: str) -> str:
    return f"veth{address.rpartition('.')[2]}"


def _hardware_address(address: str) -> str:
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


def _ip(namespace: Path, *commands: str) -> None:
    _run(namespace, ["ip", "-batch", "-"], "\n".join(commands) + "\n")


def _run(namespace: Path, argv: list[str], script: str) -> None:
    done = subprocess.run(
        ["nsenter", f"--net={namespace}", *argv], input=script, capture_output=True, text=True, check=False, timeout=120
    )
    if done.returncode:
        raise SandboxError(f"{argv[0]} failed in the sandbox's network: {done.stderr.strip()}")
