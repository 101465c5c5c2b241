"""An agent that is server and client, with the certificate of `nomad tls cert create -server`."""

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.cluster_scope import entry_id
from tests.support.proxy import Proxy
from tests.support.sandbox.agent import merged
from tests.support.systemd import needs_systemd

pytestmark = pytest.mark.full
# As on a real host, the certificate does not name the address that is advertised.
ELSEWHERE = {"addresses": {"http": "127.0.0.1 127.0.0.2"}, "advertise": {"http": "127.0.0.2"}}


@pytest.fixture(scope="module")
def box(new_module_sandbox, certificates):
    return new_module_sandbox(**merged(certificates.layout(combined=True), {"client_config": ELSEWHERE}))


def test_its_client_is_asked_so_a_forgotten_allocations_entry_goes(box, new_cli):
    box.host.consul.register(stale := entry_id(), "web")
    result = (cli := new_cli(box))("sync", "--json", "--grace", "0")
    assert (result.code, result.verdicts([stale])) == (0, {("remove", "allocation_forgotten")})
    diagnose(cli).expect("ok", "nomad clients", "each answers")


@needs_systemd
def test_setup_writes_the_name_that_its_certificate_has(shell, box):
    port = box.host.nomad.port
    done = shell.setup("--yes", NOMAD_ADDR=f"https://127.0.0.2:{port}", NOMAD_TLS_SERVER_NAME="localhost")
    assert "each answers at its own address" in done.stdout

    shell.machine.run("sed", "-i", "/^addresses/,/^]/d", "/etc/consul-reconciler/config.toml")
    with Proxy(box.host.nomad) as balancer:
        shell.setup("--yes", NOMAD_ADDR=balancer.url)
    own = {"url": f"https://127.0.0.2:{port}", "tls_server_name": "server.global.nomad"}
    assert shell.config()["nomad"]["addresses"][0] == own
