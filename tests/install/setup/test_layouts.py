"""`setup` with ACLs off, in cluster scope, and with agents that are not this host's."""

import pytest

from tests.conftest import OLDEST_NOMAD
from tests.install.setup.shell import ETC, Shell
from tests.support.proxy import Proxy, rewrite
from tests.support.systemd import needs_systemd

pytestmark = [needs_systemd, pytest.mark.full]


@pytest.mark.parametrize(
    "layout",
    [
        {"consul_acls": False, "nomad_acls": False, "combined": True},
        {"consul_acls": False, "nomad_version": OLDEST_NOMAD},
        {"nomad_acls": False},
    ],
    ids=["both", "consul", "nomad"],
)
def test_an_agent_with_acls_off_gets_no_token(new_sandbox, machine, layout):
    shell = Shell(machine, box := new_sandbox(**layout))
    shell.setup("--yes")
    for source in ("consul", "nomad"):
        acls = layout.get(f"{source}_acls", True)
        assert ("token_file" in shell.config()[source]) == machine.path(f"{ETC}/{source}.token").exists() == acls
    urls = [address["url"] for address in shell.config()["nomad"]["addresses"]]
    assert urls == list(dict.fromkeys([box.host.nomad.url, box.nomad.server.url]))
    assert shell.setup().stdout.startswith("Nothing to change.")


def test_another_hosts_consul_agent_serves_only_cluster_scope(shell, box, machine):
    """A proxy stands in for the other host: all of the sandbox's agents are on this one."""
    with Proxy(box.host.consul) as tunnel:
        tunnel.on("^GET /v1/agent/self", rewrite(lambda a: a | {"Member": a["Member"] | {"Addr": "192.0.2.1"}}))
        variables = {"CONSUL_HTTP_ADDR": tunnel.url, "NOMAD_ADDR": box.nomad.server.url}
        refused = shell.setup("--yes", check=False, **variables)
        assert refused.returncode == 1 and "node scope needs this host's Consul agent" in refused.stderr
        assert not machine.path(ETC).exists()

        shell.setup("--yes", "--scope", "cluster", **variables)
        assert "node scope needs this host's" in shell.setup("--yes", "--scope", "node", check=False).stderr
    assert shell.config()["nomad"]["addresses"] == [{"url": box.nomad.server.url}]
    assert (shell.policies("consul"), shell.policies("nomad")) == (
        {"consul-reconciler-cluster"},
        {"consul-reconciler-read"},
    )
