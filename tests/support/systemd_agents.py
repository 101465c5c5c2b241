"""A sandbox host whose Consul and Nomad are units of a test machine, beside the reconciler's own."""

import shlex
from contextlib import contextmanager

from tests.support.needs import unavailable
from tests.support.sandbox import cgroups
from tests.support.systemd import DAEMON, HOOKS
from tests.support.wait import eventually

ETC = "/etc/consul-reconciler"
NODE_WRITE = 'node { policy = "write" }\nnamespace "*" { capabilities = ["read-job"] }'
# As root, Nomad wants cgroup controllers, which the machine lacks. It must still reach the sandbox's files.
_RIGHTS = "+dac_override,+fowner,+chown"
_NOT_ROOT = ("/usr/bin/setpriv", "--reuid=nobody", f"--inh-caps={_RIGHTS}", f"--ambient-caps={_RIGHTS}")


def _unit(agent, stop_signal, wrapper=()):
    """Like HashiCorp's own: neither names the other, and only the agent itself is stopped, not its tasks."""
    variables = agent.environment | {"TMPDIR": agent.folder}
    return (
        "[Unit]\nWants=network-online.target\nAfter=network-online.target\n[Service]\n"
        f"ExecStart={shlex.join([*wrapper, *agent.argv])}\nKillMode=process\nKillSignal={stop_signal}\n"
        "Restart=on-failure\nRestartSec=2\nTimeoutStopSec=20\n"
        + "".join(f"Environment={name}={value}\n" for name, value in variables.items())
    )


def _prepare_for_nomad_as_root(machine):
    """Gives the machine cgroup controllers, and shares its mounts with the units, as systemd does when it is PID 1."""
    controllers = [name for name in cgroups.hierarchies() if not name.startswith("name=")]
    if not controllers:
        unavailable("needs version 1 cgroups")
    for name in controllers:
        machine.run("mount", "--mkdir", "-t", "cgroup", "-o", name, "cgroup", cgroups.ROOT / name)
    machine.run("mount", "--make-rshared", "/")


def start_agents(machine, box, *, nomad_as_root=False):
    """Start a sandbox that was made with `start=False`: its first host in the machine, other servers outside."""
    host = box.host
    if box.consul.server is not host.consul:
        box.consul.server.start()
    machine.add_unit("consul.service", _unit(host.consul, "SIGTERM"), enable=True)
    machine.systemctl("start", "consul.service")
    host.consul.wait_ready()
    if box.regions:
        box.give_nomad_tokens()
        if box.nomad.server is not host.nomad:
            box.nomad.server.start()
        if nomad_as_root:
            _prepare_for_nomad_as_root(machine)
        machine.add_unit("nomad.service", _unit(host.nomad, "SIGINT", () if nomad_as_root else _NOT_ROOT), enable=True)
        machine.systemctl("start", "nomad.service")
        host.nomad.wait_ready()


@contextmanager
def booted_up_to_nomad(machine, go_down):
    """Reboots, and holds Nomad back from the moment when systemd would start it."""
    gate = "touch /run/at-gate; until [ -e /run/go ]; do sleep 0.1; done"
    machine.add_unit(
        "nomad.service.d/gate.conf", f"[Service]\nExecStartPre=/bin/sh -c '{gate}'\nTimeoutStartSec=5min\n"
    )
    go_down()
    machine.boot(wait=False)
    eventually(machine.path("/run/at-gate").exists, "Nomad's turn to start")
    yield
    machine.write("/run/go", "")


def write_secret(machine, name, text):
    machine.write(f"{ETC}/{name}", text, 0o640)
    machine.run("chgrp", "consul-reconciler", f"{ETC}/{name}")


def install(machine, box, settings=""):
    """Install and start the reconciler as the manual says, with the least tokens."""
    tls = box.layout.tls
    files = {"ca_file": tls.ca_file, "cert_file": tls.cert_file, "key_file": tls.key_file} if tls else {}
    shared = "".join(f'{key} = "{ETC}/{path.name}"\n' for key, path in files.items())
    nomad = box.host.nomad.url if box.regions else f"http://127.0.0.1:{box.ports.one()}"
    machine.install_units(
        config=f'listen = "127.0.0.1:{box.ports.one()}"\n{settings}\n'
        f'[consul]\naddress = "{box.host.consul.url}"\ntoken_file = "{ETC}/consul.token"\n{shared}'
        f'[nomad]\naddresses = ["{nomad}"]\ntoken_file = "{ETC}/nomad.token"\n{shared}'
    )
    for path in files.values():
        write_secret(machine, path.name, path.read_text())
    write_secret(machine, "consul.token", f"{box.consul.reconciler_token}\n")
    write_secret(machine, "nomad.token", box.nomad.create_token(NODE_WRITE).secret if box.regions else "")
    machine.systemctl("start", HOOKS, DAEMON)
