"""`sockaddr` against Nomad's, in a network namespace with several interfaces of each kind."""

import subprocess
from contextlib import closing

import pytest

from reconciler.sandbox import binaries
from tests.jobs.templates.declaring import HostTask, template
from tests.support.needs import needs
from tests.support.sandbox.jobs import group, job, task
from tests.support.sandbox.network import Network
from tests.support.wait import eventually

# The namespace has no way out, so its public addresses lead nowhere.
LAYOUT = """
link add wan type bridge
link add idle type bridge
link set wan addrgenmode none
link set wan up
address add 192.168.5.9/24 dev wan
address add 11.0.0.2/30 dev wan
address add 100.64.1.1/32 dev wan label wan:1
address add 2a00::5/64 dev wan nodad
address add fd00::5/48 dev wan nodad
address add fe80::5/64 dev wan nodad
address add 172.17.0.1/16 dev idle
address add 192.0.2.1/24 dev idle
route add default via 192.168.5.1
"""
ORDERS = ("address", "-address", "size", "-size", "name", "-type,+size", "private", "-private", "default,-name")
SELECTIONS = (
    *('"name" "^w|lo"', '"address" "5/"', '"type" "IPv6"', '"type" "ipv6|IPv4"', '"size" "24"', '"RFC" "1918|6598"'),
    *('"rfc" "6890"', '"rfc" "4193"', '"network" "192.168.0.0/16|fd00::/8"', '"network" "192.168.5.9/32"'),
    *(f'"flags" "{flag}"' for flag in ("up", "loopback", "forwardable", "forwardable|up", "broadcast|up")),
    *(f'"flag" "{flag}"' for flag in ("global unicast", "link-local unicast", "multicast", "point-to-point")),
)
ATTRIBUTES = ("address", "host", "string", "name", "flags", "type", "network", "netmask", "mask_bits", "size")
STEPS = (
    *(f'sort "{order}"' for order in ORDERS),
    *(f"{function} {selection}" for function in ("include", "exclude") for selection in SELECTIONS),
    *('unique "name"', 'unique "address"', "limit 2", "limit 99", "offset 2", "offset -2"),
)
QUERIES = (
    *("GetPrivateIP", "GetPrivateIPs", "GetPublicIP", "GetPublicIPs"),
    *(f'GetInterfaceIP{s} "{name}"' for s in ("", "s") for name in ("wan", "lo", "idle", "none")),
    *(f'Get{kind}Interfaces | join "string" " "' for kind in ("Default", "Private", "Public")),
    *(f'GetAllInterfaces | join "{name}" " "' for name in ATTRIBUTES),
    *(f'GetAllInterfaces | {step} | join "string" " "' for step in STEPS),
    'GetAllInterfaces | include "name" "none" | attr "address"',
    'range . }}{{ attr "name" . }}{{ end',
)


@pytest.fixture
def network():
    needs("root", "ip", "nsenter")
    binaries.fetch("nomad", binaries.NOMAD_VERSION)
    with closing(Network()):
        subprocess.run(["ip", "link", "set", "lan", "down"], check=True)  # Drops its link-local address.
        subprocess.run(["ip", "-batch", "-"], input=LAYOUT.lstrip(), text=True, check=True)
        yield


@pytest.mark.full
def test_each_query_gives_what_nomad_gives(network, new_sandbox, new_cli, tmp_path):
    box, ours, theirs = new_sandbox(consul=False, nomad_acls=False), tmp_path / "ours", tmp_path / "theirs"
    text = "".join(f"{number}: {{{{ sockaddr `{query}` }}}}\n" for number, query in enumerate(QUERIES))
    script = f"cp local/out {theirs}.new && mv {theirs}.new {theirs} && exec sleep 600"
    copy = task(command=["/bin/sh", "-c", script], Templates=[{"EmbeddedTmpl": text, "DestPath": "local/out"}])
    box.nomad.submit(job("reference", group(tasks=[copy])))
    eventually(theirs.exists, "Nomad to render it")

    result = new_cli(box)("render", "--no-consul", "--jobs", HostTask(tmp_path).declare(template(ours, data=text)))
    assert result.code == 0, result.stderr
    answers = [dict(zip(QUERIES, file.read_text().splitlines(), strict=True)) for file in (ours, theirs)]
    assert answers[0] == answers[1]
    assert answers[1]["GetPrivateIP"] == "0: 192.168.5.9"
