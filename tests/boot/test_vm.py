"""The .deb under qemu, with version 2 cgroups. Emulation starves this host, and the daemon's unit is as shipped."""

import pytest

from tests.boot.stories import add_delay, cut_power_with_slow_docker, reboot_with_slow_docker, restarts
from tests.support.booted.host import BootedHost
from tests.support.booted.vm import VirtualMachine
from tests.support.needs import needs
from tests.support.sandbox import docker
from tests.support.systemd import HOOKS, PROGRAM

pytestmark = [pytest.mark.full, pytest.mark.vm, pytest.mark.timeout(7200)]


def start_containers(host):
    """Under nomad.slice, where Nomad's Podman driver puts them, and its Docker driver did. Returns their scopes."""
    options = ("run", "--detach", "--network=none", "--cgroup-parent=nomad.slice")
    host.run("sh", "-c", "mkdir -p /srv/root/bin && cp /bin/busybox /srv/root/bin")
    podman = host.run("podman", *options, "--rootfs", "/srv/root", docker.BUSYBOX, "sleep", "9999999")
    return f"libpod-{podman.strip()}.scope", f"docker-{host.run('docker', *options, docker.IMAGE).strip()}.scope"


def let_the_hook_wait_for_consul(host):
    """An emulated Consul takes minutes to start, and the shipped unit holds Nomad back for one at most."""
    start = f"[Service]\nExecStart=\nExecStart=-{PROGRAM} startup --deadline 15m\n"
    host.write(f"/etc/systemd/system/{HOOKS}.d/patient.conf", start)


def test_a_reboot_and_a_reset(deb, tmp_path):
    needs(*VirtualMachine.NEEDS)
    with BootedHost(VirtualMachine(tmp_path)) as host:
        try:
            assert host.run("docker", "info", "--format={{.CgroupDriver}} {{.CgroupVersion}}") == "systemd 2\n"
            host.run_jobs()
            host.install(deb)
            add_delay(host)
            reboot_with_slow_docker(host, containers=start_containers(host))
            assert restarts(host) == {"0"}
            let_the_hook_wait_for_consul(host)
            cut_power_with_slow_docker(host)
            assert restarts(host) == {"0"}
            assert host.harmed() == set()
        finally:
            print(host.logs())
