"""`setup` under a real systemd, against agents with ACLs and mTLS."""

import subprocess
from datetime import UTC, datetime

import pytest

from tests.install.setup.shell import ETC, TLS, acl_state, made_by_setup
from tests.support.policies import policy
from tests.support.systemd import CONFIG, DAEMON, DRAIN, HOOKS, PROGRAM, needs_systemd
from tests.support.wait import eventually

pytestmark = needs_systemd
USER = "consul-reconciler"
NO_TOKENS = {"CONSUL_HTTP_TOKEN": None, "NOMAD_TOKEN": None}
GHOST = "_nomad-task-11111111-2222-3333-4444-555555555555-group-web-web-http"


def test_it_shows_and_asks_then_sets_the_host_up_and_a_second_run_changes_nothing(shell, machine, box):
    before = shell.files(), acl_state(box)
    shown = shell.setup("--dry-run").stdout
    assert 'service_prefix "" { policy = "write" }' in shown and box.nomad.server.url in shown
    unanswered = shell.setup(check=False)
    assert unanswered.returncode == 1 and "nothing was changed" in unanswered.stderr
    assert (shell.files(), acl_state(box)) == before

    done = shell.setup(before=("sh", "-c", 'umask 077; echo y | "$@"', "sh"))
    print(done.stdout, done.stderr)
    assert done.stdout.startswith(shown)
    assert "No faults" in done.stdout
    assert done.stdout.endswith("Next: systemctl start consul-reconciler-hooks consul-reconciler\n")
    assert shell.config()["nomad"]["addresses"] == [
        {"url": box.host.nomad.url},
        {"url": box.nomad.server.url, "tls_server_name": "server.global.nomad"},
    ]
    [link] = shell.token("consul")["Policies"]
    assert box.consul.api.get(f"/v1/acl/policy/{link['ID']}")["Rules"] == policy("consul-node")
    [name] = shell.token("nomad")["Policies"]
    assert box.nomad.api.get(f"/v1/acl/policy/{name}")["Rules"] == policy("nomad-read")

    for path in (shell.config()[agent][key] for agent in ("consul", "nomad") for key in ("token_file", "key_file")):
        assert shell.may_read(USER, path) and not shell.may_read("nobody", path)
    assert not shell.may_read(USER, f"{TLS}/key.pem")
    for secret in shell.secrets.values():
        assert subprocess.run(["grep", "-rqFf-", machine.disk], input=secret, text=True, check=False).returncode == 1
    for secret in (*shell.secrets.values(), *(shell.read(f"{ETC}/{a}.token").strip() for a in ("consul", "nomad"))):
        assert secret not in done.stdout + done.stderr

    after = shell.files(), acl_state(box)
    assert shell.setup().stdout.startswith("Nothing to change.")
    assert shell.setup(**dict.fromkeys(shell.variables)).stdout.startswith("Nothing to change.")
    assert (shell.files(), acl_state(box)) == after


def put_pair(machine, leaf, folder=TLS):
    """As Vault Agent does: a new file of mode 0600, renamed over the old."""
    for name, pem in (("cert.pem", leaf.cert_chain_pems[0]), ("key.pem", leaf.private_key_pem)):
        machine.write(f"{folder}/new", pem.bytes().decode(), 0o600)
        machine.run("mv", f"{folder}/new", f"{folder}/{name}")


def test_the_units_follow_a_rotation_by_rename_by_link_and_while_the_host_is_off(shell, machine, box, certificates):
    authority = certificates.authorities["consul"]
    shell.setup("--yes")
    shell.start_units()
    daemon, copy = machine.show(DAEMON, "MainPID"), shell.config()["consul"]["key_file"]

    # Consul refuses this one, which shows that the daemon presents it.
    expired = {"not_before": datetime(2001, 1, 1, tzinfo=UTC), "not_after": datetime(2002, 1, 1, tzinfo=UTC)}
    put_pair(machine, authority.issue_by_hand(**expired))
    eventually(lambda: shell.read(copy) == shell.read(f"{TLS}/key.pem"), "the copy to follow a rename")
    box.host.consul.register("wakes-it", "wakes-it")
    eventually(lambda: "present a certificate" in machine.log(DAEMON), "the daemon to use the new certificate")

    put_pair(machine, leaf := authority.issue_by_hand(), "/etc/archive/2")
    for name in ("cert.pem", "key.pem"):
        machine.run("ln", "-sf", f"/etc/archive/2/{name}", f"{TLS}/{name}")
    box.consul.make_ghost(box.host.consul, GHOST, "web")
    eventually(lambda: GHOST not in box.consul.catalog(box.host.name), "the daemon to work again")
    assert shell.read(copy) == leaf.private_key_pem.bytes().decode()
    assert machine.show(DAEMON, "MainPID") == daemon
    assert not shell.may_read("nobody", copy)

    machine.systemctl("stop", "consul-reconciler-credentials.service")
    put_pair(machine, leaf := authority.issue_by_hand())
    machine.add_unit(f"{HOOKS}.d/test.conf", f"[Service]\nExecStartPre=/bin/cp {copy} /var/lib/{USER}/at-boot\n")
    machine.cut_power()
    machine.boot()
    assert shell.read(f"/var/lib/{USER}/at-boot") == leaf.private_key_pem.bytes().decode()

    machine.run(PROGRAM, "install-units", "--remove")
    assert machine.show("consul-reconciler-credentials.service", "ActiveState") == "inactive"


@pytest.mark.full
def test_doctor_has_the_units_user_and_no_child_has_the_operators_tokens(shell, machine):
    # Only the units' user is kept out.
    machine.run("install", "-d", "-m700", ETC)
    record = 'cat /proc/$$/environ /proc/$$/cmdline >>/run/children; exec /usr/bin/${0##*/} "$@"'
    machine.write("/run/children", "", 0o666)
    for name in ("systemctl", "systemd-sysusers"):
        machine.write(f"/opt/consul-reconciler/bin/{name}", f"#!/bin/sh\n{record}\n", 0o755)
    program = shell.read(PROGRAM).replace("\n", "\nimport os\nos.system('env >>/run/doctor')\n", 1)
    machine.write("/run/doctor", "", 0o666)
    machine.write(PROGRAM, program.replace("os.system", "os.getuid() and os.system"), 0o755)

    refused = shell.setup("--yes", check=False)
    assert refused.returncode == 1 and f"{CONFIG}: Permission denied" in refused.stderr
    seen = shell.read("/run/children"), shell.read("/run/doctor")
    assert "daemon-reload" in seen[0] and "PATH=" in seen[1]
    assert not [value for value in shell.variables.values() if value in "".join(seen)]


@pytest.mark.full
def test_the_operators_configuration_stays_and_the_running_daemon_gets_the_rest(shell, machine, box):
    own = f'\ufeff# Ours.\r\ndry_run = true  # For now.\r\n[consul]\r\naddress = "{box.host.consul.url}"\r\n'
    own += f'token = "{box.consul.reconciler_token}"\r\ncert_file = "{TLS}/cert.pem"\r\nkey_file = "{TLS}/key.pem"\r\n'
    own += f'[nomad]\r\naddresses = "{box.nomad.server.url}"\r\n'
    machine.install_units(config="")
    machine.path(CONFIG).write_bytes(own.encode())
    machine.run("sh", "-c", f"chgrp {USER} {CONFIG} && chmod 640 {CONFIG}")
    machine.add_unit(f"{HOOKS}.d/quick.conf", "[Service]\nExecStart=\nExecStart=/bin/true\n")
    shell.start_units()
    daemon = machine.show(DAEMON, "MainPID")

    done = shell.setup("--yes")
    assert box.consul.reconciler_token not in done.stdout and "Next:" not in done.stdout
    assert machine.path(f"{CONFIG}.old1").read_bytes() == own.encode()
    assert shell.read(CONFIG).startswith("# Ours.\ndry_run = true  # For now.\n")
    assert shell.config()["nomad"]["addresses"] == box.nomad.server.url
    assert shell.config()["consul"]["key_file"] == f"{ETC}/copies/consul-key.pem"
    assert not shell.may_read("nobody", CONFIG) and not shell.may_read("nobody", f"{CONFIG}.old1")
    assert list(map(len, made_by_setup(box))) == [0, 1]
    assert machine.show(DAEMON, "MainPID") not in (daemon, "0")
    assert machine.show("consul-reconciler-credentials.service", "ActiveState") == "active"
    assert "this host's node scope ends" in shell.setup("--dry-run", "--scope", "cluster").stderr


@pytest.mark.full
def test_a_host_moves_to_another_installation_with_no_token_in_the_shell(shell, machine, box):
    machine.run("cp", "-a", "/opt/consul-reconciler", "/opt/wheel")
    machine.run("/opt/wheel/bin/python", "-m", "reconciler", "install-units")
    for source in ("consul", "nomad"):
        machine.write(f"{ETC}/{source}.token", getattr(box, source).reconciler_token, 0o600)
    before = acl_state(box)

    shell.setup("--yes", **NO_TOKENS)
    assert f"path={PROGRAM} " in machine.show(DAEMON, "ExecStart")
    assert shell.read(f"{ETC}/consul.token") == box.consul.reconciler_token
    assert acl_state(box) == before


@pytest.mark.full
def test_tokens_made_elsewhere_are_followed_and_the_operators_own_is_refused(shell, machine, box):
    flags = ("--yes", "--consul-token-file", "/etc/vault/consul", "--nomad-token-file", "/etc/vault/nomad")
    machine.write("/etc/vault/consul", box.consul.management_token, 0o600)
    machine.write("/etc/vault/nomad", f"\ufeff{box.nomad.reconciler_token}\r\n", 0o600)
    refused = shell.setup(*flags, check=False)
    assert refused.returncode == 2 and "never stores" in refused.stderr
    assert not machine.path(ETC).exists()
    machine.write(CONFIG, '[consul]\ntoken_file = "/etc/vault/consul"\n')
    assert "never stores" in shell.setup("--yes", check=False).stderr

    machine.write("/etc/vault/consul", box.consul.reconciler_token, 0o600)
    before = acl_state(box)
    assert "copy-credentials" in shell.setup(*flags, "--no-units", **NO_TOKENS).stderr
    assert acl_state(box) == before
    assert machine.show(DAEMON, "LoadState") == "not-found"

    new = box.consul.create_token(policy("consul-node"))
    machine.write("/etc/vault/consul", new.secret, 0o600)
    machine.run(PROGRAM, "copy-credentials")
    assert shell.token("consul")["AccessorID"] == new.accessor
    machine.write("/etc/vault/consul", box.consul.reconciler_token, 0o600)
    assert "copy /etc/vault/consul to" in shell.setup("--dry-run", "--no-units").stdout


@pytest.mark.full
def test_the_tokens_gain_the_policies_that_new_settings_need_and_a_revoked_one_is_replaced(shell, machine, box):
    machine.write("/etc/agents/cas/ours.crt", shell.read(f"{TLS}/ca.pem"), 0o600)
    shell.setup("--yes", NOMAD_ADDR=box.nomad.server.url, CONSUL_CACERT=None, CONSUL_CAPATH="/etc/agents/cas")
    assert shell.config()["nomad"]["addresses"] == [
        {"url": box.host.nomad.url, "tls_server_name": "client.global.nomad"},
        {"url": box.nomad.server.url},
    ]
    box.nomad.api.delete("/v1/acl/policy/consul-reconciler-read")
    assert "create the Nomad policy consul-reconciler-read" in shell.setup("--yes").stdout
    secrets = [shell.token(source)["SecretID"] for source in ("consul", "nomad")]
    machine.enable(DRAIN)
    shell.setup("--yes", "--scope", "cluster")
    assert shell.config()["scope"] == "cluster"
    assert shell.policies("consul") == {"consul-reconciler-node", "consul-reconciler-cluster"}
    assert shell.policies("nomad") == {"consul-reconciler-read", "consul-reconciler-drain"}
    assert [shell.token(source)["SecretID"] for source in ("consul", "nomad")] == secrets

    for source in ("consul", "nomad"):
        getattr(box, source).api.delete(f"/v1/acl/token/{shell.token(source)['AccessorID']}")
    shell.setup("--yes")
    assert shell.policies("consul") == {"consul-reconciler-cluster"}
    assert list(map(len, made_by_setup(box))) == [1, 1]

    machine.write(CONFIG, f'sweep_nomad_registry = true\nprune_nodes = "1h"\n{shell.read(CONFIG)}', 0o644)
    shell.setup("--yes")
    assert "consul-reconciler-prune-nodes" in shell.policies("consul")
    assert "consul-reconciler-registry" in shell.policies("nomad")


@pytest.mark.full
def test_a_shell_that_lacks_something_is_told_what_before_anything_changes(shell, box):
    weak = {"CONSUL_HTTP_TOKEN": box.consul.reconciler_token}, {"NOMAD_TOKEN": box.nomad.reconciler_token}
    before = shell.files(), acl_state(box)
    for variables, words in (
        (weak[0], 'acl = "write"'),
        (weak[1], "management token"),
        (NO_TOKENS | {"SUDO_USER": "ops"}, "sudo seems to have dropped"),
        (NO_TOKENS, 'acl = "write" and a Nomad management token'),
        ({"NOMAD_CLIENT_KEY": "/etc/none"}, "/etc/none"),
    ):
        refused = shell.setup("--yes", check=False, **variables)
        assert refused.returncode == 1 and refused.stderr.startswith("error: ") and words in refused.stderr
    assert (shell.files(), acl_state(box)) == before
