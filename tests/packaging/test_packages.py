"""The .deb, the .rpm and the tar archive. One file, so that one worker builds them once."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from reconciler import __version__
from reconciler.sandbox.consul import NOMAD_POLICY
from tests.packaging.debian_host import DebianHost
from tests.support.certificates import make_tls
from tests.support.cli import ROOT
from tests.support.needs import needs
from tests.support.observer import Observer
from tests.support.sandbox.jobs import web_job
from tests.support.sandbox.packages import build_packages
from tests.support.systemd import CONFIG, DAEMON, DRAIN, HOOKS, PROGRAM, Machine, needs_systemd
from tests.support.systemd_agents import install, start_agents
from tests.support.wait import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

COMMAND = "/usr/bin/consul-reconciler"
PREFIX = "/opt/consul-reconciler"
PYTHON = f"{PREFIX}/bin/python3.11"
SITE = f"{PREFIX}/lib/python3.11/site-packages"
UNITS = "/etc/systemd/system"
OLD_LINE = "# From the older release\n"


def output(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    needs("root", "dpkg-deb", "rpm", "rpmbuild", "readelf", "strip", "debootstrap", "openssl")
    return build_packages(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def tree(packages, tmp_path_factory):
    output("dpkg-deb", "--extract", packages.deb, folder := tmp_path_factory.mktemp("tree"))
    return folder


@pytest.fixture(scope="module")
def older_deb(packages, tmp_path_factory):
    """The same package with a lower version, one more module, and another daemon's unit."""
    folder = tmp_path_factory.mktemp("older") / "tree"
    output("dpkg-deb", "--raw-extract", packages.deb, folder)
    control, site = folder / "DEBIAN/control", folder / SITE[1:]
    control.write_text(re.sub("Version: .*", "Version: 0.0.1", control.read_text()))
    (site / "dropped.py").touch()
    unit = site / "reconciler/deploy/systemd" / DAEMON
    unit.write_text(unit.read_text() + OLD_LINE)
    output("dpkg-deb", "--build", "-Znone", folder)
    return folder.with_suffix(".deb")


@pytest.fixture
def debian(packages, tmp_path):
    return DebianHost(tmp_path / "debian")


@pytest.fixture(scope="module")
def unpacked(packages, tmp_path_factory):
    host = DebianHost(tmp_path_factory.mktemp("unpacked"))
    host.run("tar", "-C", "/", "-xf", host.write("/root/package.tar.gz", packages.tar))
    return host


def test_each_package_is_small_and_holds_the_same_files(packages, tree):
    files = {f"/{path.relative_to(tree)}" for path in tree.rglob("*")} - {"/opt", "/usr", "/usr/bin"}
    assert {path for path in files if not path.startswith(PREFIX)} == {COMMAND}
    assert {f"/{name.rstrip('/')}" for name in output("tar", "-tf", packages.tar).splitlines()} == files
    assert set(output("rpm", "-qpl", packages.rpm).splitlines()) == files
    assert max(package.stat().st_size for package in (packages.deb, packages.rpm, packages.tar)) < 50e6


def test_no_file_needs_a_glibc_newer_than_2_28(tree):
    versions = {}
    for path in (path for path in tree.rglob("*") if not path.is_symlink() and path.is_file()):
        if (content := path.read_bytes()).startswith(b"\x7fELF"):
            versions[path.name] = max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", content)), default=0)
    assert {"python3.11", "libssl.so.3"} <= versions.keys()
    assert 17 <= max(versions.values()) <= 28, versions


def test_the_dependencies_are_the_locked_ones_and_have_their_licences(tree):
    licences = tree / PREFIX[1:] / "licenses"
    listed = dict(line.split("\t")[:2] for line in (licences / "components.tsv").read_text().splitlines())
    locked = {*(ROOT / "requirements.lock").read_text().split(), f"consul-reconciler=={__version__}"}
    wheels = [re.search("^Name: (.*)", path.read_text(), re.M)[1] for path in (tree / SITE[1:]).glob("*/METADATA")]
    assert "aiohttp" in wheels
    assert {f"{name}=={listed[name]}" for name in wheels} <= locked
    assert {"python", "openssl", "libffi"} <= listed.keys()
    assert [name for name in listed if not list((licences / name).glob("*"))] == ["libsqlite"]  # Public domain.


def test_dpkg_installs_upgrades_and_removes_it_with_no_python_and_no_network(debian, packages, older_deb):
    assert debian.run("sh", "-c", "ls /usr/bin/python*", check=False).returncode != 0
    assert "consul-reconciler setup" in debian.run("dpkg", "-i", debian.write("/root/old.deb", older_deb)).stdout
    assert debian.run(COMMAND, "--version", user="nobody").stdout == f"consul-reconciler {__version__}\n"
    kept = {CONFIG: "dry_run = true\n", "/var/lib/consul-reconciler/state.db": "state"}
    for path, text in kept.items():
        debian.write(path, text)

    debian.run("dpkg", "-i", debian.write("/root/new.deb", packages.deb))
    assert not debian.has(f"{SITE}/dropped.py")
    assert "install-units" in debian.run(COMMAND, "--help").stdout
    assert debian.run("dpkg", "--verify", "consul-reconciler").stdout == ""

    debian.run("dpkg", "--purge", "consul-reconciler")
    assert not debian.has(PREFIX) and not debian.has(COMMAND)
    assert {path: debian.run("cat", path).stdout for path in kept} == kept


def test_dpkg_refuses_to_install_over_a_virtual_environment(debian, packages):
    debian.write(f"{PREFIX}/pyvenv.cfg", "")
    failed = debian.run("dpkg", "-i", debian.write("/root/new.deb", packages.deb), check=False)
    assert failed.returncode != 0 and "is a virtual environment; move it away" in failed.stderr
    assert debian.run("ls", PREFIX).stdout == "pyvenv.cfg\n"


def test_the_rpm_asks_little_of_the_host_and_offers_it_no_library(packages):
    def query(*arguments):
        return output("rpm", "-qp", *arguments, packages.rpm).splitlines()

    required = {line.partition("(")[0] for line in query("--requires")}
    assert required == {"/bin/sh", "grep", "libc.so.6", "libgcc_s.so.1", "libstdc++.so.6", "rpmlib"}
    assert all(line.startswith("consul-reconciler") for line in query("--provides"))
    files = set(query("--queryformat", "[%{FILEUSERNAME} %{FILEMODES:perms}\n]"))
    assert files == {f"root {mode}" for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx")}
    for tag, script in {"PREIN": "preinst", "POSTTRANS": "postinst", "PREUN": "prerm"}.items():
        assert query("--queryformat", f"%{{{tag}}}") == (ROOT / "packaging/scripts" / script).read_text().splitlines()


def test_rpm_runs_the_scripts_so_that_only_a_removal_takes_the_units_away(debian, packages):
    """On Debian, which stands in for a host that uses rpm, and has no running systemd."""

    def rpm(*arguments):
        debian.beside("sh", "-c", 'exec rpm --root "$PWD/root" --dbpath /rpm --nodeps "$@"', "sh", *arguments)

    debian.write(f"{PREFIX}/pyvenv.cfg", "home = /nowhere\n")
    debian.run("useradd", "--system", "consul-reconciler")
    with pytest.raises(AssertionError, match="is a virtual environment; move it away"):
        rpm("--install", packages.rpm)
    assert debian.run("ls", PREFIX).stdout == "pyvenv.cfg\n"
    debian.run("rm", "-r", PREFIX)
    rpm("--install", packages.rpm)
    debian.run(COMMAND, "install-units")
    debian.run("rm", f"{UNITS}/{DRAIN}")
    rpm("--reinstall", packages.rpm)  # It runs the scripts of an upgrade.
    assert debian.has(f"{UNITS}/{DRAIN}") and debian.has(f"{UNITS}/multi-user.target.wants/{HOOKS}")
    rpm("--erase", "consul-reconciler")
    assert not debian.has(PREFIX)
    assert debian.run("find", UNITS, "-name", "consul-reconciler*").stdout == ""


def test_every_module_loads_and_the_grammar_is_not_built_again(unpacked):
    script = """
import importlib, pkgutil, lark.lark, reconciler, zoneinfo
for module in pkgutil.walk_packages(reconciler.__path__, "reconciler."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
zoneinfo.ZoneInfo("Europe/Paris")
del lark.lark.load_grammar
importlib.import_module("hcl2.parser").parser().parse("a = 1\\n")
"""
    log = unpacked.run(PYTHON, "-IBv", "-c", script, user="nobody").stderr
    assert f"# code object from '{SITE}/reconciler/" in log
    assert re.findall(r"# code object from (/.*\.py)$", log, re.M) == []  # Nothing was compiled.


def test_the_archive_renders_a_template_from_a_consul_that_the_system_trusts(unpacked, new_sandbox, tmp_path):
    tls = make_tls(tmp_path / "tls", mutual=False)
    box = new_sandbox(nomad=False, consul_acls=False, tls=tls)
    box.host.consul.api.request("PUT", "/v1/kv/greeting", b"hello")
    template = {"DestPath": "/srv/out", "EmbeddedTmpl": '{{ key "greeting" }}', "ChangeMode": "noop"}
    task = {"Name": "t", "Driver": "command", "Config": {"running": ["true"]}, "Templates": [template]}
    unpacked.write("/srv/jobs/a.json", json.dumps({"Job": {"ID": "a", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}}))
    # The host's own Python settings must not reach the package's.
    env = {"CONSUL_HTTP_ADDR": box.host.consul.url, "PYTHONHOME": "/nowhere"}

    def render():
        return unpacked.run(COMMAND, "render", "--jobs=/srv/jobs", "--no-nomad", env=env, network=True, check=False)

    assert "certificate" in render().stderr
    subject = output("openssl", "x509", "-hash", "-noout", "-in", tls.ca_file).strip()
    for store in (f"/etc/ssl/certs/{subject}.0", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"):
        unpacked.write(store, tls.ca_file)
        done = render()
        assert done.returncode == 0, done
        assert unpacked.run("cat", "/srv/out").stdout == "hello"
        unpacked.run("rm", store, "/srv/out")


@needs_systemd
def test_package_setup_and_start_give_a_daemon_that_cleans_up_after_a_power_cut(packages, new_sandbox, tmp_path):
    box = new_sandbox(start=False, separate_consul_server=True, heartbeat="2s", tls=make_tls(tmp_path / "tls"))
    machine = Machine(tmp_path / "disk")
    shutil.rmtree(machine.disk / PREFIX[1:])
    operator = {"CONSUL_HTTP_TOKEN": box.consul.management_token, "NOMAD_TOKEN": box.nomad.management_token}
    with machine:
        start_agents(machine, box)
        machine.run("dpkg", "-i", packages.deb)
        machine.run(COMMAND, "setup", "--yes", env=box.environment() | operator)
        # The default port may be taken on the machine that runs the tests.
        listen = f'[Service]\nEnvironment="ARGUMENTS=--listen 127.0.0.1:{box.ports.one()}"\n'
        machine.add_unit(f"{DAEMON}.d/port.conf", listen)
        machine.systemctl("start", HOOKS, DAEMON)
        stale = box.entries(*box.run_job(web := web_job()))
        # Otherwise the boot hook would be first, or Nomad itself might be.
        machine.path(f"{UNITS}/multi-user.target.wants/{HOOKS}").unlink()
        nomad, writes = box.host.nomad, box.host.nomad.consul_token
        nomad.use_consul_token(box.consul.create_token(NOMAD_POLICY.replace('"write"', '"read"')))

        machine.cut_power()
        box.nomad.wait_for(web, "lost")
        machine.boot()
        box.host.consul.wait_ready()
        eventually(lambda: not stale & Observer(box.host.consul).anywhere(), "the stale entries to go")
        eventually(lambda: all(entry in machine.log(DAEMON) for entry in stale), "the daemon to log the removals")
        assert all(entry in machine.run(COMMAND, "history", "--json").stdout for entry in stale)
        nomad.use_consul_token(writes)
        machine.systemctl("restart", "nomad.service")
        live = eventually(lambda: box.entries(*box.nomad.allocations(web, "running")), "the job to return")
        eventually(lambda: live <= Observer(box.host.consul).everywhere(), "its new entries")


@needs_systemd
def test_a_move_from_a_wheel_an_upgrade_and_a_removal_take_out_no_service(packages, older_deb, new_sandbox, tmp_path):
    box = new_sandbox(start=False)
    with Machine(tmp_path / "disk") as machine:
        start_agents(machine, box)
        install(machine, box)
        machine.enable(DRAIN)
        machine.systemctl("start", DRAIN)
        live = box.entries(*box.run_job(web_job()))
        unit, config = machine.path(f"{UNITS}/{DAEMON}"), machine.path(CONFIG).read_text()

        def registrations():
            """An entry that was removed and registered again has a new index."""
            catalog = Observer(box.host.consul).catalog()
            return {entry: catalog[entry]["CreateIndex"] for entry in live}

        def invocations():
            return {name: machine.show(name, "InvocationID") for name in (DAEMON, HOOKS, DRAIN)}

        def dpkg_install(package):
            before = invocations()
            done = machine.run("dpkg", "-i", package)
            assert {name for name, invocation in invocations().items() if invocation != before[name]} == {DAEMON}
            assert machine.systemctl("is-active", DAEMON, HOOKS, DRAIN).split() == ["active"] * 3
            assert machine.path(f"/proc/{machine.show(DAEMON, 'MainPID')}/exe").readlink() == Path(PYTHON)
            return done

        registered = registrations()
        machine.run("mv", PREFIX, f"{PREFIX}.venv")
        dpkg_install(older_deb)
        assert OLD_LINE in unit.read_text()
        dpkg_install(packages.deb)
        assert OLD_LINE not in unit.read_text()
        assert machine.show(DAEMON, "NeedDaemonReload") == "no"

        unit.write_text(unit.read_text().replace(f"{PROGRAM} run", f"{PROGRAM} run --dry-run"))
        machine.systemctl("daemon-reload")
        assert "edited" in dpkg_install(packages.deb).stderr
        assert "run --dry-run" in unit.read_text()

        machine.run("dpkg", "--remove", "consul-reconciler")
        assert "not going down" in machine.log(HOOKS) and "not going down" in machine.log(DRAIN)
        assert machine.systemctl("list-units", "--state=active", "--no-legend", "consul-reconciler*.service") == ""
        assert list(machine.path(UNITS).rglob("consul-reconciler*.service")) == []
        assert not machine.path(PREFIX).exists()
        assert machine.path(CONFIG).read_text() == config
        assert machine.path("/var/lib/consul-reconciler/state.db").exists()
        assert registrations() == registered
        assert box.host.nomad.node()["SchedulingEligibility"] == "eligible"
