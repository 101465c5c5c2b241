"""Requests for services that no Consul here can hold. The record stands in for one from a release with multi-port."""

import pytest

from reconciler.entries.restore_requests import agent_request, catalog_request
from reconciler.state.journal import Record

PORTS = [{"Name": "http", "Port": 80, "Default": True}, {"Name": "admin", "Port": 81, "Default": False}]


def record(**fields):
    registration = {"ID": "web-1", "Service": "web", "Address": "", "Port": 80, **fields}
    return Record(0, "host", "web-1", "web", None, "operator", "", "removed", registration, "service", ["agent"], [])


@pytest.mark.parametrize("service_of", [agent_request, lambda record: catalog_request(record)["Service"]])
def test_a_service_is_sent_with_its_port_or_its_ports_and_never_both(service_of):
    several, one = service_of(record(Ports=PORTS)), service_of(record(Ports=None))
    assert (several["Ports"], "Port" in several) == (PORTS, False)
    assert (one["Port"], "Ports" in one) == (80, False)
