"""Each finding about addresses, TLS and leaders, on a sandbox that is really broken that way."""

import socket
import threading
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from tests.doctor.diagnosis import diagnose
from tests.support.certificates import NAMES, make_tls
from tests.support.sandbox.api import Tls
from tests.support.wait import eventually


def issue(authority, folder, hours):
    """A certificate that expires in that many hours."""
    folder.mkdir()
    tls = Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
    leaf = authority.issue_cert(*NAMES, not_after=datetime.now(UTC) + timedelta(hours=hours))
    authority.cert_pem.write_to_path(tls.ca_file)
    leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
    leaf.private_key_pem.write_to_path(tls.key_file)
    return tls


def test_an_address_that_does_not_answer_is_a_fault_unless_another_does(cluster, cli, tmp_path):
    closed = f"http://127.0.0.1:{cluster.ports.one()}"
    found = diagnose(cli, CONSUL_HTTP_ADDR=closed, NOMAD_ADDR=closed)
    found.expect("fault", "consul", "connection refused", "CONSUL_HTTP_ADDR").expect("fault", "nomad", "NOMAD_ADDR")
    assert found.faults == {"consul", "nomad"}

    (config := tmp_path / "config.toml").write_text(f'[nomad]\naddresses = ["{closed}", "{cluster.host.nomad.url}"]')
    assert not diagnose(cli, "--config", config, NOMAD_ADDR=None).expect("warning", "nomad", closed).faults


def test_each_mistake_with_tls_is_told_apart(new_sandbox, new_cli, tmp_path):
    tls = issue(authority := trustme.CA(), tmp_path / "agents", hours=49)
    box = new_sandbox(tls=tls)
    cli = new_cli(box)

    found = diagnose(cli, NOMAD_SKIP_VERIFY="true").expect("warning", "nomad tls", "not verified")
    found.expect("warning", "consul tls", f"{box.host.consul.url} expires in 48h", f"{tls.cert_file} expires in 48h")
    assert not found.faults

    found = diagnose(cli, CONSUL_CACERT=make_tls(tmp_path / "other").ca_file, NOMAD_TLS_SERVER_NAME="wrong.example")
    found.expect("fault", "consul tls", "not trusted", "CONSUL_CACERT").expect("fault", "nomad tls", "TLS_SERVER_NAME")

    plain = box.host.consul.url.replace("https", "http")
    found = diagnose(cli, CONSUL_HTTP_ADDR=plain, NOMAD_CLIENT_CERT=None, NOMAD_CLIENT_KEY=None)
    # Whether the alert or the reset arrives first is a matter of timing; both name the fix.
    assert "https://" in found.said("fault", "consul tls") + found.said("fault", "consul"), found
    assert "NOMAD_CLIENT_CERT" in found.said("fault", "nomad tls") + found.said("fault", "nomad"), found

    expired = issue(authority, tmp_path / "expired", hours=-1)
    env = {"CONSUL_CLIENT_CERT": expired.cert_file, "CONSUL_CLIENT_KEY": expired.key_file}
    found = diagnose(cli, **env, NOMAD_CLIENT_KEY=expired.key_file)
    found.expect("warning", "consul tls", f"{expired.cert_file} has expired").expect("fault", "nomad tls", "not a pair")
    assert found.faults & {"consul", "consul tls"}


@pytest.mark.full
def test_sound_tls_has_no_warning(new_sandbox, new_cli, tmp_path):
    found = diagnose(new_cli(new_sandbox(tls=make_tls(tmp_path))))
    found.expect("ok", "consul tls", "is verified").expect("ok", "nomad tls", "is verified")
    assert not found.faults and not found.said("warning", "consul tls") + found.said("warning", "nomad tls")


def test_https_to_an_agent_without_tls_is_a_fault(cluster, cli):
    found = diagnose(cli, CONSUL_HTTP_ADDR=cluster.host.consul.url.replace("http", "https"))
    found.expect("fault", "consul tls", "ended the TLS handshake", "use http://")


def test_plain_http_to_another_address_than_loopback_is_a_warning(cluster, cli):
    # Linux sends this address to the host itself.
    found = diagnose(cli, CONSUL_HTTP_ADDR=f"http://0.0.0.0:{cluster.host.consul.port}")
    found.expect("warning", "consul tls", "in the clear")


@pytest.mark.full
def test_agents_that_have_lost_their_servers_answer_and_have_no_leader(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    cli = new_cli(box)
    box.consul.server.kill()
    box.nomad.server.kill()
    found = diagnose(cli).expect("ok", "consul").expect("ok", "nomad")
    found.expect("fault", "consul leader", "knows no leader (", "quorum")
    found.expect("fault", "nomad leader", "knows no leader (", "quorum")


@pytest.mark.full
def test_servers_that_have_never_had_a_quorum_know_no_leader(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(
        start=False,
        nomad_version=nomad_version,
        consul_acls=False,
        nomad_acls=False,
        consul_config={"bootstrap": False, "bootstrap_expect": 3},
        server_config={"server": {"bootstrap_expect": 3}},
    )
    for server in (box.consul.server, box.nomad.server):
        server.start(wait=False)
        eventually(lambda server=server: server.api.get("/v1/agent/self"), "the server to answer")
    found = diagnose(new_cli(box), NOMAD_ADDR=box.nomad.server.url)
    found.expect("fault", "consul leader", "knows no leader; start enough Consul servers")
    found.expect("fault", "nomad leader", "knows no leader", "start enough Nomad servers")
    assert found.faults == {"consul leader", "nomad leader"}


def test_a_region_that_does_not_exist_is_told_from_a_lost_quorum(cli):
    found = diagnose(cli, NOMAD_REGION="mars").expect("fault", "nomad leader", "No path to region", "NOMAD_REGION")
    assert found.faults == {"nomad leader"}


@pytest.mark.full
def test_an_agent_without_a_leader_is_a_warning_beside_one_that_has_one(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(relay=True)
    box.nomad.cut_off(box.host.nomad)
    (config := tmp_path / "config.toml").write_text(
        f'[nomad]\naddresses = ["{box.nomad.server.url}", "{box.host.nomad.url}"]'
    )
    found = diagnose(new_cli(box), "--config", config, NOMAD_ADDR=None).expect("ok", "nomad leader")
    assert not found.expect("warning", "nomad leader", f"{box.host.nomad.url} knows no leader").faults


def test_neither_agent_is_taken_for_the_other(cluster, cli):
    found = diagnose(cli, CONSUL_HTTP_ADDR=cluster.host.nomad.url, NOMAD_ADDR=cluster.host.consul.url)
    found.expect("fault", "consul", "is Consul's HTTP API").expect("fault", "nomad", "is Nomad's HTTP API")
    assert found.faults == {"consul", "nomad"}


@pytest.mark.full
def test_a_frozen_agent_and_another_program_on_the_port_are_faults(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    cli = new_cli(box)
    box.host.consul.pause()
    with socket.create_server(("127.0.0.1", 0)) as other:

        def greet():
            with other.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(b"SSH-2.0-OpenSSH_9.2\r\n\r\n")

        threading.Thread(target=greet, daemon=True).start()
        found = diagnose(cli, NOMAD_ADDR=f"http://127.0.0.1:{other.getsockname()[1]}")
    found.expect("fault", "consul", "did not answer in time").expect("fault", "nomad", "did not answer in HTTP")
