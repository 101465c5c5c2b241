"""Fixtures for real agents. Tests share `cluster`; those that break something take one from `new_sandbox`."""

import os
import signal
import subprocess
from contextlib import ExitStack, closing

import pytest

from reconciler.sandbox.binaries import NOMAD_VERSION, fetch, version_of

pytest.register_assert_rewrite("tests.support")

from tests.support.cli import Cli  # noqa: E402
from tests.support.needs import needs, needs_containers  # noqa: E402
from tests.support.observer import Observer  # noqa: E402
from tests.support.quick import QuickRun  # noqa: E402
from tests.support.sandbox import namespaces  # noqa: E402
from tests.support.sandbox.cluster import Layout, Sandbox  # noqa: E402
from tests.support.sandbox.workload_identity import TooOldError  # noqa: E402
from tests.support.systemd import Machine  # noqa: E402
from tests.support.wait import eventually  # noqa: E402

OLDEST_NOMAD = "1.6.3"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need no agent and no state machine")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickRun())
    # A maintainer's shell must never point a test at a real cluster.
    for name in [name for name in os.environ if name.startswith(("CONSUL_", "NOMAD_"))]:
        del os.environ[name]
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The oldest Nomad has no workload identity."""

    def possible(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return not (params.get("nomad_version") == OLDEST_NOMAD and params.get("new_sandbox"))

    items[:] = filter(possible, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the end of each agent's and daemon's log beside a failure."""
    report = yield
    if report.failed:
        for folder in item.config.stash.setdefault(_FOLDERS, []):
            for log in sorted(folder.glob("*/*.log")):
                report.sections.append((str(log), "\n".join(log.read_text(errors="replace").splitlines()[-8:])))
    return report


_FOLDERS = pytest.StashKey()


def _sandboxes(request):
    with ExitStack() as stack:

        def new(*, start=True, **layout):
            layout = getattr(request, "param", {}) | layout
            if layout.get("containers"):
                needs_containers()
            try:
                sandbox = stack.enter_context(closing(Sandbox(Layout(**layout))))
            except TooOldError as error:
                pytest.skip(str(error))
            request.config.stash.setdefault(_FOLDERS, []).append(sandbox.folder)
            return sandbox.start() if start else sandbox

        yield new


new_sandbox = pytest.fixture(_sandboxes, name="new_sandbox")
new_module_sandbox = pytest.fixture(_sandboxes, name="new_module_sandbox", scope="module")
new_session_sandbox = pytest.fixture(_sandboxes, name="new_session_sandbox", scope="session")


@pytest.fixture(scope="session", params=[NOMAD_VERSION, pytest.param(OLDEST_NOMAD, marks=pytest.mark.full)])
def nomad_version(request):
    """The release that runs, which SANDBOX_NOMAD decides if it is set."""
    if not os.environ.get("SANDBOX_NOMAD"):
        return request.param
    if request.param == OLDEST_NOMAD:
        pytest.skip("SANDBOX_NOMAD stands in for every release, and is run once")
    return ".".join(map(str, version_of(fetch("nomad"))))


@pytest.fixture(scope="session")
def cluster(new_session_sandbox):
    """One host, with ACLs on both. Leave it as you found it."""
    return new_session_sandbox()


@pytest.fixture
def new_cli():
    """`new_cli(sandbox, host=None, **options)`; whatever it starts ends with the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Cli(*args, **options)))


@pytest.fixture
def cli(cluster, new_cli):
    return new_cli(cluster)


@pytest.fixture
def observer(cluster):
    return Observer(cluster.host.consul)


@pytest.fixture
def run_job(cluster):
    """`cluster.run_job`, but the job and its services are gone after the test."""
    jobs = []

    def run(job):
        jobs.append(job)
        return cluster.run_job(job)

    yield run
    allocations = [allocation for job in jobs for allocation in cluster.nomad.allocations(job)]
    for job in jobs:
        cluster.nomad.stop_job(job)
    eventually(lambda: not cluster.entries(*allocations), "the test's services to go")


@pytest.fixture
def machine(tmp_path):
    """A host with systemd as its first process."""
    with Machine(tmp_path / "disk") as machine:
        yield machine


@pytest.fixture
def own_network():
    """Moves this thread, and all that it starts, into a network namespace where NAT rules harm nobody."""
    needs("root", "nft", "ip")
    with namespaces.entered("net"):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
