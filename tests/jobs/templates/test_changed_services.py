"""Of many services, the one that changed is read first, and no change is missed. Real Consul."""

import re
import threading
import time
from itertools import islice

import pytest

from tests.jobs.templates.declaring import becomes, template, text_of
from tests.support.proxy import Proxy, delay, respond
from tests.support.wait import consistently, eventually

COUNT = 40
# Well within the 30 s after which everything is read anyway.
SOON = 15


class Services:
    """Each has one instance on port 1, and a line in the file."""

    def __init__(self, keys, proxy, out):
        self.api, self.node, self.proxy, self.out = keys.api, keys.prefix, proxy, out
        self.names = [f"{keys.prefix}-{n}" for n in range(COUNT)]

    def register(self, n, port, key="first", **more):
        service = {"ID": f"{n}-{key}", "Service": self.names[n], "Port": port}
        self.api.put("/v1/catalog/register", {"Node": self.node, "Address": "192.0.2.1", "Service": service, **more})

    def deregister(self, **what):
        self.api.put("/v1/catalog/deregister", {"Node": self.node, **what})

    def ports(self, n):
        return (text_of(self.out) or "\n" * COUNT).split("\n")[n].split()

    def shows(self, n, *ports):
        eventually(lambda: self.ports(n) == list(map(str, ports)), f"the ports {ports}", timeout=SOON, interval=0.02)

    def rest(self):
        """Waits until no service has been read for a while."""

        def is_quiet():
            before = self.proxy.count("/health/service/")
            time.sleep(0.2)
            return self.proxy.count("/health/service/") == before

        eventually(is_quiet, "the reads to end")
        self.proxy.requests.clear()

    def read(self):
        return [int(n) for r in list(self.proxy.requests) for n in re.findall(r"/health/service/\w+-(\d+)", r.target)]


@pytest.fixture
def services(consul_only, task, start, keys, tmp_path):
    with Proxy(consul_only.host.consul) as proxy:
        services = Services(keys, proxy, tmp_path / "out")
        for n in range(COUNT):
            services.register(n, 1)
        lines = [f'{{{{ range service "{name}" }}}}{{{{ .Port }}}} {{{{ end }}}}' for name in services.names]
        task.declare(template(services.out, data="\n".join(lines)))
        start(env={"CONSUL_HTTP_ADDR": proxy.url})
        eventually(lambda: services.ports(0))
        services.rest()
        yield services
    services.deregister()


def test_the_service_that_changed_is_read_before_the_others(services):
    def change_port(n):
        services.register(n, 2)
        services.shows(n, 2)

    def add_instance(n):
        services.register(n, 2, "second", Check={"Name": f"c{n}", "ServiceID": f"{n}-second", "Status": "passing"})
        services.shows(n, 1, 2)

    def remove_instance(n):
        services.deregister(ServiceID=f"{n}-first")
        services.shows(n)

    numbers = iter(range(COUNT))
    for change in (change_port, add_instance, remove_instance):
        # Twice, or it could be chance. More tries, since the reading of everything every 30 s may come between.
        hits = 0
        for n in islice(numbers, 5):
            services.rest()
            change(n)
            if (hits := hits + (services.read()[:1] == [n])) == 2:
                break
        assert hits == 2, change.__name__


def test_a_change_that_nothing_points_to_still_reaches_the_file(services):
    services.register(10, 2, "second")
    services.shows(10, 1, 2)

    for port, answer in enumerate([respond(403, "Permission denied"), respond(200, "<html>"), respond(200, {})], 2):
        services.proxy.on("/v1/txn", answer)
        services.register(20, port)
        services.shows(20, port)


@pytest.mark.full
def test_a_slow_background_read_never_puts_an_older_answer_back(services):
    held, release = threading.Event(), threading.Event()

    def hold_the_first(request, forward):
        response = forward()
        if not held.is_set():
            held.set()
            release.wait(2)
        return response

    services.proxy.on(f"/health/service/{services.names[10]}", hold_the_first)
    services.register(20, 2)
    assert held.wait(SOON)
    services.register(10, 2)
    services.shows(10, 2)
    # No later read may cover a mistake up.
    services.proxy.on("/health/service/", delay(5))
    release.set()
    consistently(lambda: services.ports(10) == ["2"], "the new port", seconds=2, interval=0.005)


@pytest.mark.full
def test_a_nodes_new_address_is_seen_without_the_periodic_read(task, start, keys, tmp_path):
    node, out = {"Node": keys.prefix, "Address": "192.0.2.1"}, tmp_path / "out"
    keys.api.put("/v1/catalog/register", node | {"Service": {"Service": keys.prefix}})
    task.declare(template(out, data=f'{{{{ range service "{keys.prefix}" }}}}{{{{ .Address }}}}{{{{ end }}}}'))
    start()
    becomes(out, "192.0.2.1")
    consistently(lambda: text_of(out) == "192.0.2.1", "the watches to settle", seconds=1)
    keys.api.put("/v1/catalog/register", node | {"Address": "192.0.2.2"})
    eventually(lambda: text_of(out) == "192.0.2.2", "the new address", timeout=SOON)
    keys.api.put("/v1/catalog/deregister", {"Node": keys.prefix})


@pytest.mark.full
def test_a_peers_service_is_watched_by_itself(consul_only, task, start, keys, tmp_path):
    """This Consul has no peering. It ignores `peer`, and the proxy stands in for lists that lack a peer's rows."""
    node, out = {"Node": keys.prefix, "Address": "192.0.2.1"}, tmp_path / "out"
    keys.api.put("/v1/catalog/register", node | {"Service": {"Service": keys.prefix, "Port": 1}})
    task.declare(template(out, data=f'{{{{ range service "{keys.prefix}?peer=east" }}}}{{{{ .Port }}}}{{{{ end }}}}'))
    with Proxy(consul_only.host.consul) as proxy:
        proxy.on("peer=east", respond(200, [], {"X-Consul-Index": "1"}))
        proxy.on("/v1/health/service/", lambda _, forward: forward())
        start(env={"CONSUL_HTTP_ADDR": proxy.url})
        becomes(out, "1")
        consistently(lambda: text_of(out) == "1", "the watches to settle", seconds=1)
        keys.api.put("/v1/catalog/register", node | {"Service": {"Service": keys.prefix, "Port": 2}})
        eventually(lambda: text_of(out) == "2", "the new port", timeout=SOON)
    keys.api.put("/v1/catalog/deregister", {"Node": keys.prefix})
