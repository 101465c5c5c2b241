"""Reads the ports that Nomad's bridge mode forwards. That takes root, and changes nothing."""

import os
import re
import shutil

from reconciler.host import child_processes
from reconciler.model.network import NatRule
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_JUMP = re.compile(r'^-A CNI-HOSTPORT-DNAT -p tcp .*id: \\"([0-9a-f-]{36})\\".* -j (CNI-DN-\w+)$', re.MULTILINE)
_FORWARD = re.compile(r"^-A (CNI-DN-\w+) (?:-d (\S+)/32 )?-p tcp .*--dport ([0-9]+) -j DNAT ", re.MULTILINE)
_TIMEOUT, _LIMIT = 5.0, 16 << 20


async def read_nat_rules() -> FoundOrUnknown[tuple[NatRule, ...]]:
    program = shutil.which("iptables-save", path="/usr/sbin:/sbin:/usr/bin:/bin")
    if os.geteuid() != 0 or program is None:
        return Unknown(Fault.DENIED, "only root can read the NAT rules, with iptables-save")
    done = await child_processes.run([program, "-t", "nat"], _TIMEOUT, limit=_LIMIT)
    if isinstance(done, Unknown):
        return done
    if not done.value.ok:
        return Unknown(Fault.LOCAL, f"iptables-save {done.value.ending}")
    return Found(parse_nat_rules(done.value.output))


def parse_nat_rules(saved: str) -> tuple[NatRule, ...]:
    forwards: dict[str, list[tuple[str, int]]] = {}
    for chain, host, port in _FORWARD.findall(saved):
        forwards.setdefault(chain, []).append((host, int(port)))
    jumps = _JUMP.findall(saved)
    return tuple(NatRule(owner, chain, *to) for owner, chain in jumps for to in forwards.get(chain, ()))
